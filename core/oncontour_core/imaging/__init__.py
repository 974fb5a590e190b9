"""DICOM series to volumes, masks to and from structure sets, and overlap measures."""
