"""Importing a model that nnU-Net v2 has trained. Read against nnU-Net 2.8.1."""
