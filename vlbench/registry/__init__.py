"""Discovery of components, and their instantiation from validated parameters."""
