"""Masks to and from the DICOM objects that carry them: RTSTRUCT and SEG."""
