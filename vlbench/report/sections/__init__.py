"""Builders of the document blocks that make up each section of a leaderboard page."""
