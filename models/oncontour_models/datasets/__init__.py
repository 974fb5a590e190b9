"""Labelled scans as clinics and public sets lay them out, and their split by patient."""
