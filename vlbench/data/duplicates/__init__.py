"""Detection of exact duplicates and near-duplicates among images."""
