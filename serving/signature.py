"""What the exporter tells the server: one typed record in the ONNX file's metadata."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

METADATA_KEY = "keras_gated.signature"
FLOW_METADATA_KEY = "keras_gated.flow"
FORMAT = 3
# The format that added each field. A file is written in the oldest that holds the fields it uses.
_SINCE = {"features": 2, "resizes": 3, "min_steps": 3, "is_whole": 3, "counts": 3, "flush": 3}

Batching = Literal["padded", "equal", "single"]


class Resize(NamedTuple):
    """What a layer makes of a number of steps: (steps * scale + offset) // divisor, and at least 0."""

    scale: int = 1
    offset: int = 0
    divisor: int = 1

    def apply(self, steps: Any, maximum: Any = np.maximum) -> Any:
        return maximum(steps * self.scale + self.offset, 0) // self.divisor


def resized(steps: Any, resizes: Sequence[Resize]) -> Any:
    """A number of steps, or an array of them, after some layers."""
    for resize in resizes:
        steps = resize.apply(steps)
    return steps


@dataclass(frozen=True)
class Tensor:
    """One of the model's own inputs or outputs.

    Attributes:
        name: Its name in the ONNX graph.
        dtype: A NumPy type name.
        shape: The shape of one record, without the batch axis. None is a free axis.
        clock: Set when axis 0 of `shape` is time. Tensors with the same clock have the same number
            of steps in any one record, so an output is trimmed to the length of that clock's inputs.
        lengths: For an input with a clock, in a model that may be padded: the name of the optional
            int32 graph input, of shape (batch,), that takes each row's count of steps. Rows are padded
            at the end with zeros, and a count may be 0. Left out, every row is whole.
        vocabulary: For an input of tokens, which must be whole numbers from 0 to `vocabulary - 1`.
        features: For an input, the names of the values on its last axis, if they are known. An input that
            is one number a step has one name.
        resizes: For an output, how its length follows from that of its clock's inputs, if it differs.
        min_steps: For an input, the fewest steps that the model's windows need, if that is more than 1.
        is_whole: For an input of a streaming export, whether every push has all its steps, as it has an
            encoder's outputs for a decoder.
        counts: For an output of a streaming export that holds steps back, the int32 graph output that has
            each row's number of steps.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    clock: int | None = None
    lengths: str | None = None
    vocabulary: int | None = None
    features: tuple[str, ...] = ()
    resizes: tuple[Resize, ...] = ()
    min_steps: int = 0
    is_whole: bool = False
    counts: str | None = None


@dataclass(frozen=True)
class State:
    """A value that a streaming export carries from one chunk to the next.

    Every state starts as zeros. Free axes (the height and width of a convolutional state) may start
    at size 1: the graph broadcasts them, and the output has the full size.

    Attributes:
        name: The required graph input.
        output: The graph output that holds its next value.
        dtype: A NumPy type name.
        shape: The shape for one stream, without the batch axis.
        started: True for the flag of a model whose initial state is learned or computed from its
            inputs. Where the flag is 0 the graph uses that initial state in place of the carried one;
            it comes out as 1. Whoever sets a stream's state by hand must set the flag to 1.
    """

    name: str
    output: str
    dtype: str
    shape: tuple[int | None, ...]
    started: bool = False


@dataclass(frozen=True)
class Signature:
    """How to call an exported sequence model.

    Attributes:
        inputs: The model's own inputs, in the order of `keras.tree.flatten`.
        outputs: The model's own outputs, likewise.
        batching: Which records may share a call. "padded": any that differ only in their number of
            steps. "equal": only those of equal shapes. "single": none, as the model mixes its rows.
        reason: Why `batching` is not "padded".
        states: Empty unless the export is a streaming one.
        output_form: How Keras returns the outputs: one array, a list, or a dict keyed by output name.
        routes: For each recurrent layer, the ONNX operator that runs it and why.
        flush: For a streaming export that holds steps back, the int32 graph input, of shape (batch,), that is
            1 where a row's sequence ends with this chunk. The steps that were held back then come out.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    batching: Batching
    reason: str = ""
    states: tuple[State, ...] = ()
    output_form: Literal["array", "list", "dict"] = "array"
    routes: tuple[str, ...] = ()
    flush: str | None = None

    def to_metadata(self) -> dict[str, str]:
        """Return the entries to store in the ONNX file's metadata, in the oldest format that holds them."""
        fields, version = asdict(self), 1
        for entry in (fields, *fields["inputs"], *fields["outputs"]):
            for name in entry.keys() & _SINCE:
                if entry[name]:
                    version = max(version, _SINCE[name])
                else:
                    del entry[name]
        return {METADATA_KEY: json.dumps({"format": version, **fields})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> "Signature":
        """Read the record back. Raises ValueError if it is missing, damaged or from a newer release."""
        if FLOW_METADATA_KEY in metadata:
            raise ValueError("it is a RAFT export. Run it with `gated-serving flow` or `FlowEstimator`.")
        if METADATA_KEY not in metadata:
            raise ValueError(
                "it has no keras-gated signature. Export the Keras model with `keras-gated export`."
            )
        try:
            fields = json.loads(metadata[METADATA_KEY])
            version = fields.pop("format")
            if version <= FORMAT:
                for key, kind in (("inputs", Tensor), ("outputs", Tensor), ("states", State)):
                    fields[key] = tuple(kind(**_frozen(entry)) for entry in fields[key])
                return cls(**_frozen(fields))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"its signature is damaged ({error!r}). Export the model again.") from error
        raise ValueError(
            f"it has format {version}, and this release reads up to {FORMAT}. Upgrade keras-gated."
        )


def _frozen(fields: Mapping[str, Any]) -> dict[str, Any]:
    frozen = {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
    return frozen | ({"resizes": tuple(Resize(*r) for r in fields["resizes"])} if "resizes" in fields else {})
