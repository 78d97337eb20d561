"""What the exporter tells the server: one typed record in the ONNX file's metadata."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal

METADATA_KEY = "keras_gated.signature"
FLOW_METADATA_KEY = "keras_gated.flow"
FORMAT = 2  # adds `Tensor.features`

Batching = Literal["padded", "equal", "single"]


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
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    clock: int | None = None
    lengths: str | None = None
    vocabulary: int | None = None
    features: tuple[str, ...] = ()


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
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    batching: Batching
    reason: str = ""
    states: tuple[State, ...] = ()
    output_form: Literal["array", "list", "dict"] = "array"
    routes: tuple[str, ...] = ()

    def to_metadata(self) -> dict[str, str]:
        """Return the entries to store in the ONNX file's metadata, in the oldest format that holds them."""
        fields = asdict(self)
        for tensor in (*fields["inputs"], *fields["outputs"]):
            if not tensor["features"]:
                del tensor["features"]
        version = FORMAT if any(tensor.features for tensor in self.inputs) else 1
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
    return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}
