"""The sample table, image metadata, attributes and patient grouping."""
