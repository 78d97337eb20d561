"""Small data that ships with the package. README.md in this folder has the credit."""

from importlib import resources

import numpy as np

Labelled = tuple[list[np.ndarray], np.ndarray]


def japanese_vowels() -> tuple[Labelled, Labelled]:
    """Nine speakers saying /ae/, as (sequences, labels) for training (270) and for testing (370).

    A sequence has 7 to 29 steps of 12 cepstral coefficients, and a label is a speaker from 0 to 8.
    By Kudo, Toyama and Shimbo (1999), from the UCI repository (doi 10.24432/C5NS47), under CC BY 4.0.
    """
    with (resources.files(__name__) / "japanese_vowels.npz").open("rb") as file, np.load(file) as data:
        train, test = (
            (
                np.split(data[f"{part}_frames"], np.cumsum(data[f"{part}_lengths"])[:-1]),
                data[f"{part}_labels"],
            )
            for part in ("train", "test")
        )
    return train, test


def bouncing(
    sprites: np.ndarray, clips: int, steps: int, size: int, *, each: int = 1, seed: int = 0
) -> np.ndarray:
    """Make clips of pictures that bounce around a square, in the manner of Moving MNIST.

    Args:
        sprites: (count, height, width), with values from 0 to 1.
        clips, steps, size: The result has the shape (clips, steps, size, size, 1).
        each: How many sprites a clip has.
        seed: Fixes their choice, places and speeds.
    """
    random = np.random.default_rng(seed)
    height, width = sprites.shape[1:]
    room = size - np.array([height, width])
    if room.min() < 1:
        raise ValueError(f"Sprites of {height} x {width} cannot move in frames of size {size}. Raise `size`.")
    frames = np.zeros((clips, steps, size, size), np.float32)
    for clip in np.repeat(np.arange(clips), each):
        sprite, angle = sprites[random.integers(len(sprites))], random.uniform(0, 2 * np.pi)
        velocity = size * random.uniform(0.04, 0.08) * np.array([np.sin(angle), np.cos(angle)])
        path = random.uniform(0, room) + np.arange(steps)[:, None] * velocity
        for frame, (y, x) in zip(
            frames[clip], np.rint(room - abs(path % (2 * room) - room)).astype(int), strict=True
        ):
            np.maximum(frame[y : y + height, x : x + width], sprite, out=frame[y : y + height, x : x + width])
    return frames[..., None]
