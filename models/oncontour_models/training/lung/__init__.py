"""Synthetic training data for lung CT: lesions, benign findings and phantoms."""
