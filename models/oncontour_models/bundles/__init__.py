"""Model bundles: the manifest, the catalogue, and the shipped models."""
