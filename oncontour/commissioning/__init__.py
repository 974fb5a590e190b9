"""Checking an installation with phantoms, and keeping a record of it."""
