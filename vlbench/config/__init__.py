"""The benchmark configuration: its schema, overrides and in-memory Python inputs."""
