"""How well a model contours labelled scans, and whether one model is better than another."""
