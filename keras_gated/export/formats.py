"""What the pipeline needs of a file format."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from keras_gated.export.settings import Target
from serving.signature import Signature

NamedArrays = dict[str, np.ndarray]
Reloaded = Callable[[NamedArrays], NamedArrays]


class File(Protocol):
    """A converted model, which is never changed."""

    @property
    def signature(self) -> Signature:
        """The plan's, less what the converted graph does without."""

    def rounded(self, weights: str) -> File:
        """The same with its weights in another type."""

    def write(self, path: Path) -> None: ...

    def reload(self, path: Path) -> list[Reloaded]:
        """Open what was written, in each way that a user would. The runtime's own operators come first."""

    def seal(self, path: Path, signature: Signature, *, is_float_only: bool = False) -> Signature:
        """Store the signature that the check has left, and return it as it is stored.

        `is_float_only` tells `serving` to compute in floats even where the weights are integers.
        """


@dataclass(frozen=True)
class Format[Source]:
    """How a plan, or a RAFT, becomes a file.

    Attributes:
        require: Raises ValueError if a path holds anything but an earlier export of this kind.
    """

    target: Target
    require: Callable[[Path], None]
    convert: Callable[[Source], File]
