"""Hold-out splits, folds, episodes and leakage checks."""
