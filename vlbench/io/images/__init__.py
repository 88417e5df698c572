"""Image decoding, intensity normalization and augmentation."""
