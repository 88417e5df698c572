"""Dataset preparation, the method grid, and the plans that the runner executes."""
