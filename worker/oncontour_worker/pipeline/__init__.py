"""A series in, a structure set and a report out."""
