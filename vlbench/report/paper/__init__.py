"""The `paper/` export: LaTeX tables, figures, a methods paragraph and its bibliography."""
