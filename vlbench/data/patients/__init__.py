"""Inference of patient ids from columns, paths and DICOM headers."""
