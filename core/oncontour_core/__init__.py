"""What every part shares: errors, DICOM imaging and the record of jobs."""
