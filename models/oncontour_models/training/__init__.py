"""From labelled scans to a bundle. Needs the `train` extra."""
