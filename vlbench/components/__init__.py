"""The plugin contract: base classes that plugins implement, and the values passed to them."""
