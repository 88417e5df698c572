"""Execution of a plan as local or Slurm jobs."""
