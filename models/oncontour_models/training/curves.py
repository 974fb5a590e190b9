"""A plot of the training loss and the validation Dice."""

import io

import numpy as np
from matplotlib.figure import Figure


def encode_curves(losses: list[float], validations: list[tuple[int, float]]) -> bytes:
    """Return a PNG of each step's loss and of the (step, mean Dice) `validations`."""
    figure = Figure(figsize=(9, 3.4), dpi=110, layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    parts = np.array_split(np.array([range(len(losses)), losses]), min(len(losses), 200), axis=1)
    left.plot(*np.transpose([part.mean(axis=1) for part in parts]))
    left.set(title="Training loss", xlabel="Step", ylim=(0, None))
    right.plot([step for step, _ in validations], [dice for _, dice in validations], "o-")
    right.set(title="Mean Dice on whole scans left out", xlabel="Step", ylim=(0, 1))
    for axes in (left, right):
        axes.grid(alpha=0.3)
    file = io.BytesIO()
    figure.savefig(file, format="png")
    return file.getvalue()
