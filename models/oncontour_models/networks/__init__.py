"""The PyTorch modules. Needs the `train` extra."""
