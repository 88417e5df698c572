"""Feature extraction, the feature cache, and the inputs that methods receive."""
