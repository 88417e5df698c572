"""Readers for images, DICOM files, tables and prompts, with downloads and archive extraction."""
