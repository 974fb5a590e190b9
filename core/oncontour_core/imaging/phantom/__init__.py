"""A synthetic patient with a known lesion, for demonstrations and checks."""
