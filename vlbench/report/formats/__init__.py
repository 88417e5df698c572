"""Renderers for Markdown, HTML, LaTeX, SVG, CSV, JSON and terminal output."""
