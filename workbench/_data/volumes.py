"""Synthetic volumes: simple solids, drawn by formula into noisy grids."""

import numpy as np
from numpy.typing import NDArray

SIDE = 16
SHAPES = ("ball", "cube", "ring", "rod")
_NOISE = 0.1


def draw_volumes(per_class: int, seed: int) -> tuple[NDArray[np.uint8], NDArray[np.str_]]:
    """Volumes of shape (16, 16, 16, 1), each one solid of random size, place and orientation, and their names."""
    # RandomState's stream is frozen, so these are the same volumes under every NumPy release.
    rng = np.random.RandomState(seed)
    names = np.tile(np.array(SHAPES), per_class)
    grid = np.indices((SIDE,) * 3).reshape(3, -1) - (SIDE - 1) / 2
    volumes = np.empty((len(names), SIDE**3), np.uint8)
    for volume, name in zip(volumes, names, strict=True):
        rotation, _ = np.linalg.qr(rng.normal(size=(3, 3)))
        points = rotation @ (grid - rng.uniform(-1.5, 1.5, (3, 1)))
        density = np.clip(0.5 - _distance(name, points, rng.uniform(4, 6)), 0, 1)
        volume[:] = np.rint(255 * np.clip(0.8 * density + rng.normal(0, _NOISE, SIDE**3), 0, 1))
    return volumes.reshape(-1, SIDE, SIDE, SIDE, 1), names


def _distance(name: str, points: NDArray[np.float64], size: float) -> NDArray[np.float64]:
    """How far outside the solid each point lies, in voxels; negative inside."""
    height, from_axis = points[0], np.hypot(points[1], points[2])
    if name == "ball":
        distance = np.hypot(height, from_axis) - 0.8 * size
    elif name == "cube":
        distance = np.abs(points).max(axis=0) - 0.65 * size
    elif name == "ring":
        distance = np.hypot(height, from_axis - 0.8 * size) - 0.3 * size
    else:
        distance = np.maximum(from_axis - 0.4 * size, np.abs(height) - 1.2 * size)
    return np.asarray(distance)
