"""Leaderboard pages, figures, terminal output and paper exports."""
