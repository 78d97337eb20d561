"""Flow in files: Middlebury's .flo, KITTI's 16-bit PNG, .npy, and colour-wheel pictures."""

import os
from pathlib import Path

import numpy as np

from serving.atomic import replacing
from serving.errors import ServingError
from serving.flow.extras import library
from serving.flow.images import read_image
from serving.flow.scores import is_known

# Each format's suffixes. A suffix alone means the first format that has it.
FORMATS = {"flo": (".flo",), "npy": (".npy",), "colour": (".png", ".jpg", ".jpeg"), "kitti": (".png",)}

_FLO_TAG = b"PIEH"
_KITTI_ZERO, _KITTI_STEPS = 2**15, 64  # the code for no motion, and the codes in a pixel


def format_of(path: str | os.PathLike[str], format: str | None = None) -> str:
    """The format to write to `path`: the one given, if the suffix allows it, or else the suffix's own."""
    allowed = [name for name, suffixes in FORMATS.items() if Path(path).suffix.lower() in suffixes]
    if not allowed or format not in (None, *allowed):
        choices = "; ".join(f"{name}: {', '.join(suffixes)}" for name, suffixes in FORMATS.items())
        raise ServingError(
            f"Cannot write {format or 'flow'} to {path}. Use a format's own suffix ({choices})."
        )
    return format or allowed[0]


def read_flow(path: str | os.PathLike[str]) -> np.ndarray:
    """Read a .flo, .npy or KITTI .png file as (height, width, 2), with NaN where the flow is unknown."""
    suffix = Path(path).suffix.lower()
    try:
        if suffix == ".png":
            codes = read_image(path)
            if codes.dtype != np.uint16:
                raise ValueError("it has 8 bits a channel, where KITTI's flow has 16")
            flow = np.where(codes[..., 2:] > 0, (codes[..., :2] - float(_KITTI_ZERO)) / _KITTI_STEPS, np.nan)
        elif suffix == ".npy":
            flow = np.load(path, allow_pickle=False)
        else:
            content = Path(path).read_bytes()
            if not content.startswith(_FLO_TAG):
                raise ValueError("it does not start as a .flo file does")
            width, height = np.frombuffer(content, "<u4", 2, 4)
            flow = np.frombuffer(content, "<f4", offset=12).reshape(height, width, 2)
        if flow.ndim != 3 or flow.shape[-1] != 2:
            raise ValueError(f"its shape is {flow.shape}, not (height, width, 2)")
        flow = flow.astype(np.float32)
    except (ValueError, EOFError) as error:
        raise ServingError(
            f"Cannot read flow from {path}: {error}. Give a whole .flo, .npy or KITTI .png file."
        ) from error
    return np.where(is_known(flow)[..., None], flow, np.nan)


def write_flow(
    path: str | os.PathLike[str], flow: np.ndarray, format: str | None = None, max_flow: float | None = None
) -> None:
    """Write (height, width, 2) whole or not at all, in one of `FORMATS`. `max_flow` is for `to_colours`."""
    format, known = format_of(path, format), is_known(flow)[..., None]
    with replacing(path) as draft, draft.open("wb") as file:
        if format == "npy":
            np.save(file, flow)
        elif format == "flo":
            size, values = np.array(flow.shape[1::-1], "<u4"), np.where(known, flow, 1e10).astype("<f4")
            file.write(_FLO_TAG + size.tobytes() + values.tobytes())
        else:
            rgb = to_colours(flow, max_flow) if format == "colour" else _kitti_codes(flow, known)
            file.write(library("cv2").imencode(Path(path).suffix.lower(), rgb[..., ::-1])[1])


def _kitti_codes(flow: np.ndarray, known: np.ndarray) -> np.ndarray:
    codes = np.rint(np.where(known, flow, 0).astype(np.float64) * _KITTI_STEPS) + _KITTI_ZERO
    if codes.min() < 0 or codes.max() >= 2 * _KITTI_ZERO:
        raise ServingError("KITTI's format cannot hold motion of 512 pixels or more. Write .flo or .npy.")
    return np.concatenate([codes, known], -1).astype(np.uint16)


def to_colours(flow: np.ndarray, max_flow: float | None = None) -> np.ndarray:
    """Picture a flow on Middlebury's colour wheel (Baker et al. 2011), as uint8 RGB.

    Hue is direction, and white is no motion. Colour is full at `max_flow` pixels, by default the longest
    vector. Unknown flow is black.
    """
    known = is_known(flow)[..., None]
    flow = np.where(known, flow, 0)
    flow = flow / (max_flow or np.linalg.norm(flow, axis=-1).max() + 1e-5)
    return library("flow_vis").flow_uv_to_colors(flow[..., 0], flow[..., 1]) * known
