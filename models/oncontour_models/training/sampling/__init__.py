"""The crops that a network learns from, made on the device that trains it."""
