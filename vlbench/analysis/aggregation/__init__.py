"""Loading of stored results, grouped into comparable sets."""
