"""The output directory of a run or a suite."""
