"""Selection of the label source, label parsing, and aggregation of repeated rows."""
