"""Pairs of frames with exactly known motion."""

from collections.abc import Sequence

import numpy as np

_WAVES = 24


def moving_textures(
    count: int, size: Sequence[int] = (128, 128), *, speed: float = 6.0, discs: int = 2, seed: int = 0
) -> tuple[tuple[np.ndarray, np.ndarray], np.ndarray]:
    """Return `(frames1, frames2), flow`: textured discs sliding over a sliding background.

    Args:
        count: The number of pairs.
        size: The height and width.
        speed: The largest motion along each axis, in pixels.
        discs: The number of discs, each with its own motion.
        seed: Fixes the result.
    """
    random = np.random.default_rng(seed)
    height, width = size
    grid = np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1).astype(np.float32)
    frames = np.empty((2, count, height, width, 3), np.float32)
    flow = np.empty((count, height, width, 2), np.float32)
    for index in range(count):
        for layer in range(discs + 1):
            motion = random.uniform(-speed, speed, 2).astype(np.float32)
            centre = random.uniform(0, 1, 2) * (width, height)
            radius = random.uniform(0.15, 0.3) * min(size) if layer else np.inf
            # A sum of waves can be read at any point, so motion by fractions of a pixel is exact.
            waves = (random.normal(size=(2, _WAVES)) * np.geomspace(0.03, 0.5, _WAVES)).astype(np.float32)
            phases = random.uniform(0, 2 * np.pi, _WAVES).astype(np.float32)
            colours, base = random.normal(0, 9, (_WAVES, 3)), random.uniform(70, 185, 3)
            for time, points in enumerate((grid, grid - motion)):
                inside = np.linalg.norm(points - centre, axis=-1) <= radius
                frames[time, index, inside] = base + np.sin(points[inside] @ waves + phases) @ colours
                if time == 0:
                    flow[index, inside] = motion
    first, second = frames.clip(0, 255).round()
    return (first, second), flow
