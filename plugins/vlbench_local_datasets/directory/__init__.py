"""Directory scanning, class-directory layouts, path resolution and mask detection."""
