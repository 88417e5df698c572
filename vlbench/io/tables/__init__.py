"""Readers of CSV, JSON, Excel and Parquet tables."""
