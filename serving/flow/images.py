"""Decodes image files."""

import io
import os
import re
from pathlib import Path

import numpy as np

from serving.errors import ServingError
from serving.flow.extras import library

_TIFF_STARTS = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_GAP = rb"(?:\s|#[^\r\n]*[\r\n])+"
# The value of white in a PGM, PPM or PAM file.
_MAXVAL = re.compile(
    rb"(P[2356])%b\d+%b\d+%b(\d+)|(P7).*?^MAXVAL\s+(\d+)" % ((_GAP,) * 3), re.DOTALL | re.MULTILINE
)


def read_image(path: str | os.PathLike[str]) -> np.ndarray:
    """Decode an image to RGB, upright. White is 255 in uint8, 65535 in uint16, and else as stored."""
    cv2, content = library("cv2"), Path(path).read_bytes()
    try:
        image = _read_tiff(content) if content.startswith(_TIFF_STARTS) else None
    except (ValueError, IndexError, KeyError, RuntimeError) as error:
        raise ServingError(f"{path} is a damaged or unusual TIFF file ({error}). Save it as PNG.") from error
    if image is None and content:
        image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR_RGB | cv2.IMREAD_ANYDEPTH)
    if image is None:
        raise ServingError(f"{path} is damaged or not an image. Give a PNG, JPEG, TIFF or PPM file.")
    if header := _MAXVAL.match(content[:4096]):
        kind, white = filter(None, header.groups())
        if image.itemsize > 1 or kind not in (b"P2", b"P3"):  # OpenCV scales only those
            return _full_range(image, int(white))
    return image


def _read_tiff(content: bytes) -> np.ndarray | None:
    """Decode a grey or RGB TIFF, of which OpenCV misreads planes, alpha, floats and inverted greys."""
    tifffile = library("tifffile")
    with tifffile.TiffFile(io.BytesIO(content)) as file:
        page, kinds = file.pages.first, tifffile.PHOTOMETRIC
        if page.photometric not in (kinds.MINISBLACK, kinds.MINISWHITE, kinds.RGB) or page.bitspersample == 1:
            return None
        image = page.asarray()
        image = np.moveaxis(image, page.axes.index("S"), -1) if "S" in page.axes else image[..., None]
        image = image[..., :3] if page.photometric == kinds.RGB else image[..., [0, 0, 0]]
        if image.dtype.kind == "u" and image.itemsize <= 2:
            image = _full_range(image, 2**page.bitspersample - 1)
            image = ~image if page.photometric == kinds.MINISWHITE else image
        elif page.photometric == kinds.MINISWHITE:
            raise ValueError("its greys are inverted, with no stated value for black")
        orientation = page.tags.valueof("Orientation", 1) - 1
    image = image.swapaxes(0, 1) if orientation >= 4 else image
    return np.flip(image, ((), (1,), (0, 1), (0,))[orientation % 4])


def _full_range(image: np.ndarray, white: int) -> np.ndarray:
    top = np.iinfo(image.dtype).max
    return image if white == top else np.rint(np.minimum(image * (top / white), top)).astype(image.dtype)
