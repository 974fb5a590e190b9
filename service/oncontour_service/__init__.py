"""The ways in and out: the HTTP gateway and the DICOM node."""
