"""What the exporter tells `FlowEstimator`, and the sizes of frame that RAFT takes."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass

from serving.errors import ServingError, newer_format
from serving.signature import FLOW_METADATA_KEY as METADATA_KEY

FORMAT = 1

CELL = 8  # the side, in pixels, of a cell of the coarse flow
MIN_SIDE = 64  # one cell at the coarsest level of the correlation pyramid


@dataclass(frozen=True)
class FlowSignature:
    """The record in a RAFT export's metadata.

    In format 1 the graph takes `frame1` and `frame2`, and optionally `iterations`, `initial_flow` and
    `features1`. It gives `flow`, `coarse_flow` and `features2`.

    Attributes:
        size: "small" or "large".
        iterations: The number of updates when none is given.
    """

    size: str
    iterations: int

    def to_metadata(self) -> dict[str, str]:
        """Return the entries to store in the ONNX file's metadata."""
        return {METADATA_KEY: json.dumps({"format": FORMAT} | asdict(self))}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "FlowSignature":
        """Read the record back. Raises ValueError if it is missing, damaged or from a newer release."""
        remedy = "Make one with `keras-gated export CHECKPOINT -o raft.onnx`."
        if METADATA_KEY not in metadata:
            raise ValueError(f"it is not a RAFT export. {remedy}")
        try:
            fields = json.loads(metadata[METADATA_KEY])
            if fields["format"] <= FORMAT:
                return cls(fields["size"], int(fields["iterations"]))
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"it is a damaged RAFT export ({error!r}). {remedy}") from error
        raise newer_format("it", fields["format"], FORMAT)


def check_sizes(first: Sequence[int], second: Sequence[int]) -> None:
    """Raise ServingError unless two shapes (batch, height, width) make a pair that RAFT can take."""
    sizes = [f"{width} x {height}" for _, height, width in (first, second)]
    if sizes[0] != sizes[1]:
        raise ServingError(
            f"The frames differ in size: {sizes[0]} and {sizes[1]} (width x height). Crop or resize one."
        )
    if first[0] != second[0] and None not in (first[0], second[0]):
        raise ServingError(f"The batches hold {first[0]} and {second[0]} frames. Give as many of each.")
    if min(first[1:]) < MIN_SIDE:
        raise ServingError(
            f"Frames of {sizes[0]} (width x height) are too small: RAFT needs {MIN_SIDE} pixels a side. "
            "Enlarge or pad them."
        )
