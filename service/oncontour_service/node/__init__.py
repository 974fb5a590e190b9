"""The DICOM node: the storage SCP, and delivery to the planning system."""
