"""Resumable downloads and archive extraction."""
