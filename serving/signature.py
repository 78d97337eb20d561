"""What the exporter tells the server: one typed record in the ONNX file's metadata."""

import json
from collections.abc import Callable, Mapping, Sequence
from copy import replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

import msgspec
import numpy as np

from serving.errors import newer_format

METADATA_KEY = "keras_gated.signature"
_RAFT_1_KEY = "keras_gated.flow"  # where the first format of RAFT exports has its `Raft`
FORMAT = 4
TEXT = "object"  # the type of strings, as NumPy holds them
NEW_TIME_AXIS = -1  # of a result, such as generated tokens, whose steps are those of no input

Batching = Literal["padded", "equal", "single"]


class _Stored(msgspec.Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part of the signature. Its fields are the keys of its JSON."""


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


class Text(_Stored, frozen=True):
    """How strings become the ids that a graph takes.

    Attributes:
        words: Each id's word, or None for an id that no word has.
        unknown, buckets: The first id for other words, and how many there are. Among several, a word's
            64-bit FarmHash fingerprint chooses. With none, such a word is an error.
        cleaning: What is done to a string first, in order: `("lower", ENCODING)`, `("upper", ENCODING)`,
            `("strip",)`, `("wrap", BEFORE, AFTER)` and `("replace", RE2_PATTERN, REPLACEMENT, COUNT)`.
            With the encoding "" only ASCII changes case, and the count -1 replaces every match.
        split: "category" gives each string one id. The others cut a record's one string into steps, or
            each step's into a further axis: at "whitespace", at the "separator", into "characters", or
            "never".
        ngrams: The sizes of the runs of those that count as words.
        is_counted: Whether the graph takes the count of each id, and not the ids.
    """

    words: tuple[str | None, ...]
    unknown: int
    buckets: int = 1
    cleaning: tuple[tuple[Any, ...], ...] = ()
    split: Literal["category", "whitespace", "separator", "characters", "never"] = "category"
    separator: str = ""
    ngrams: tuple[int, ...] = (1,)
    is_counted: bool = False

    def __repr__(self) -> str:
        return f"Text({len(self.words)} words, split={self.split!r})"


class Spacing(NamedTuple):
    """The distance between steps: so many of a "number", "second", "day", "business day" or kind of month."""

    unit: str
    size: int | float

    def __str__(self) -> str:
        return (
            f"{self.size:g}"
            if self.unit == "number"
            else f"{self.size:g} {self.unit}{'' if self.size == 1 else 's'}"
        )


class Layout(_Stored, frozen=True):
    """How the long table that a model was trained on was read. Its other columns are named in each `Tensor`.

    Attributes:
        window, horizon: As in `TableDataset`, or 0.
        stride: That of windows without a horizon, or 0.
        spacing: That of the steps, if there is a horizon.
        time_format: That of the times, if they had one and it was certain.
    """

    id_columns: tuple[str, ...]
    time_columns: tuple[str, ...]
    window: int = 0
    horizon: int = 0
    stride: int = 0
    spacing: Spacing | None = None
    time_format: str | None = None

    def __str__(self) -> str:
        parts = [
            f"series by {', '.join(self.id_columns)}" if self.id_columns else "one series",
            f"time in {', '.join(self.time_columns)}" if self.time_columns else "rows in order",
            f"windows of {self.window}" if self.window else "whole series",
        ]
        if self.horizon:
            parts.append(f"a horizon of {self.horizon} steps of {self.spacing}")
        return "; ".join(parts)


class Tensor(_Stored, frozen=True):
    """One of the model's own inputs or outputs.

    Attributes:
        name: Its name in the ONNX graph.
        dtype: A NumPy type name. Text is "object".
        shape: The shape of one record, without the batch axis. None is a free axis.
        time_axis: Set when axis 0 of `shape` is time. Tensors with the same time axis have the same number
            of steps in any one record, so an output is trimmed to the length of that time axis's inputs.
        lengths: For an input with a time axis, in a model that may be padded: the name of the int32
            vector with each row's count of steps. Rows are padded at the end with zeros, and a count may
            be 0. Its default makes every row whole. None if no result depends on it.
        vocabulary: For an input of tokens, which must be whole numbers from 0 to `vocabulary - 1`.
        features: For an input, the names of the values on its last axis, if they are known. An input that
            is one number a step has one name.
        resizes: For an output, how its length follows from that of its time axis's inputs, if it differs.
        min_steps: For an input, the fewest steps that the model's windows need, if that is more than 1.
        min_total: The same for an input that is streamed, of which only a whole sequence needs so many.
        window: For an input, the length that the model declares, and so was trained on. It is 0 if there is
            none, or if the model is stateful.
        is_whole: For an input of a streaming export, whether every push has all its steps, as it has an
            encoder's outputs for a decoder.
        counts: For an output of a streaming export with look-ahead, the int32 graph output that has
            each row's number of steps.
        classes: For an output, the names of the classes that its last axis scores.
        threshold: Where that axis has one score for two classes, the score above which it is the second.
        is_multilabel: Whether it scores several classes, each of which is a label above `threshold`.
        allow_missing: For an input, whether it may hold NaN or, if it is text, missing values.
        ids: For an input of text, the graph inputs that it is turned into. It is none itself.
        text: For one of those, how.
        is_shared: For an input of a file made elsewhere, whether it has no batch axis, so that only records
            that agree on it can share a call.
        is_future: For an input, whether it takes a table's known columns over the horizon.
        targets: For an output, the columns of a table that it predicts.
        quantiles: For such an output, those that its last axis holds.
        delay: For an output that has `counts`, the most input steps by which a stream of it lags behind.
    """

    name: str
    dtype: str
    shape: tuple[int | None, ...]
    time_axis: int | None = msgspec.field(default=None, name="clock")
    lengths: str | None = None
    vocabulary: int | None = None
    features: tuple[str, ...] = ()
    resizes: tuple[Resize, ...] = ()
    min_steps: int = 0
    is_whole: bool = False
    counts: str | None = None
    classes: tuple[str, ...] = ()
    threshold: float = 0.5
    allow_missing: bool = False
    ids: tuple[Tensor, ...] = ()
    text: Text | None = None
    is_shared: bool = False
    min_total: int = 0
    window: int = 0
    is_multilabel: bool = False
    is_future: bool = False
    targets: tuple[str, ...] = ()
    quantiles: tuple[float, ...] = ()
    delay: int = 0

    @property
    def is_text(self) -> bool:
        return self.dtype == TEXT

    @property
    def is_streamed(self) -> bool:
        """For an input, whether a stream gets it chunk by chunk."""
        return self.time_axis is not None and not self.is_whole

    @property
    def step_shape(self) -> tuple[int | None, ...]:
        """`shape` without its time axis."""
        return self.shape if self.time_axis is None else self.shape[1:]

    def has_steps_of(self, feed: Tensor) -> bool:
        """For an output. A text that is padded or cut to a fixed length has that, and no time axis."""
        if self.time_axis is not None:
            return self.time_axis == feed.time_axis and not self.resizes
        is_padded = feed.text and feed.text.split != "category" and not feed.text.is_counted
        return bool(is_padded and feed.time_axis is None and self.shape[1:] and self.shape[:1] == feed.shape)

    @property
    def labelling(self) -> str:
        """For people, how an output's scores become labels."""
        if self.is_multilabel:
            return f"every class above {self.threshold:g}"
        return f"{self.classes[1]!r} above {self.threshold:g}" if self.shape[-1] == 1 else "the best class"

    @property
    def is_category(self) -> bool:
        """Whether it is text whose strings are each one value, such as a word, and not a sequence."""
        return any(feed.text and (feed.text.split == "category" or len(feed.shape) > 1) for feed in self.ids)


class State(_Stored, frozen=True):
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


class Raft(_Stored, frozen=True):
    """A RAFT's graph also takes the optional `iterations`, `initial_flow` and `features1`, and gives
    `coarse_flow` and `features2`.

    Attributes:
        size: "small" or "large".
        iterations: The number of updates when none is given.
    """

    size: str
    iterations: int

    def signature(self) -> Signature:
        frames = tuple(Tensor(name, "float32", (None, None, 3)) for name in ("frame1", "frame2"))
        flow = Tensor("flow", "float32", (None, None, 2))
        return Signature(frames, (flow,), "single", "one pair fills the cores", raft=self)


class Signature(_Stored, frozen=True, dict=True):
    """How to call an exported model.

    Attributes:
        inputs: The model's own inputs, in the order of `keras.tree.flatten`.
        outputs: The model's own outputs, likewise.
        batching: Which records may share a call. "padded": any that differ only in their number of
            steps. "equal": only those of equal shapes. "single": none, as the model mixes its rows.
        reason: Why `batching` is not "padded".
        states: Empty unless the export is a streaming one.
        output_form: How Keras returns the outputs: one array, a list, or a dict keyed by output name.
        routes: For each recurrent layer, the ONNX operator that runs it and why.
        flush: For a streaming export with look-ahead, the int32 graph input, of shape (batch,), that is
            1 where a row's sequence ends with this chunk. The delayed steps then come out.
        promoted: The `lengths` that are constants in the file, and become inputs when `serving` loads it.
            An input with a default would make onnxruntime warn, and other runtimes cannot feed one.
        is_random: Whether the model draws random numbers.
        heads: The most heads of any layer that compares every step with every other, whose memory therefore
            grows with the square of the length. 0 if there is none.
        layout: That of the table that the model was trained on, if the export was given it.
        sample_rate: That of the model's audio, in Hz, or 0 if the export was given none.
        context: In a streaming export, the values inside the graph that follow from the inputs that are not
            streamed, such as an encoder's outputs. Generation computes them once.
        raft: Set if the model is a RAFT.
        is_reversed: Whether a layer gives its steps last to first, so an output's may be in either order.
    """

    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    batching: Batching
    reason: str = ""
    states: tuple[State, ...] = ()
    output_form: Literal["array", "list", "dict"] = "array"
    routes: tuple[str, ...] = ()
    flush: str | None = None
    promoted: tuple[str, ...] = ()
    is_random: bool = False
    heads: int = 0
    layout: Layout | None = None
    sample_rate: int = 0
    context: tuple[Tensor, ...] = ()
    raft: Raft | None = None
    is_reversed: bool = False

    @cached_property
    def feeds(self) -> tuple[Tensor, ...]:
        """The inputs as the graph takes them, with ids in place of text."""
        return tuple(feed for tensor in self.inputs for feed in tensor.ids or [tensor])

    @cached_property
    def tokens(self) -> Tensor | None:
        """If the outputs' steps are those of a text and of no other input, the feed of its tokens."""
        read = [t for t in self.inputs if any(y.has_steps_of(x) for x in t.ids or [t] for y in self.outputs)]
        if len(read) != 1 or self.is_reversed or not read[0].is_text or read[0].features:
            return None
        if read[0].shape[1:] not in ((), (1,)):
            return None
        return next(feed for feed in read[0].ids if any(y.has_steps_of(feed) for y in self.outputs))

    @property
    def timing(self) -> list[str]:
        """For people, the sample rate and each output's delay."""
        rate = self.sample_rate
        lines = [f"audio at {rate} Hz"] if rate else []
        for tensor in (tensor for tensor in self.outputs if tensor.delay):
            unit = f"samples, or {1000 * tensor.delay / rate:.1f} ms" if rate else "input steps or samples"
            lines.append(f"in a stream, the delay of {tensor.name} is at most {tensor.delay} {unit}")
        return lines

    def with_feeds(self, change: Callable[[Tensor], Tensor]) -> Signature:
        """A copy in which each of `feeds` is changed."""
        inputs = [replace(t, ids=tuple(map(change, t.ids))) if t.ids else change(t) for t in self.inputs]
        return replace(self, inputs=tuple(inputs))

    def narrowed(self, batching: Batching, reason: str) -> Signature:
        """A copy for a model that may not be padded. It keeps its lengths only to be given no steps."""
        narrow = replace(self, batching=batching, reason=reason)
        return (
            narrow
            if self.flush
            else replace(narrow, promoted=()).with_feeds(lambda t: replace(t, lengths=None))
        )

    def to_metadata(self) -> dict[str, str]:
        """Return the entries to store in the ONNX file's metadata."""
        stored = msgspec.to_builtins(self, enc_hook=lambda numpy_scalar: numpy_scalar.item())
        return {METADATA_KEY: json.dumps({"format": FORMAT, **stored})}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> Signature:
        """Read the record back. Raises ValueError if it is damaged or from a newer release."""
        key, newest = (METADATA_KEY, FORMAT) if METADATA_KEY in metadata else (_RAFT_1_KEY, 1)
        try:
            stored = json.loads(metadata[key])
            version = stored.pop("format")
            if version <= newest:
                if key == _RAFT_1_KEY:
                    return msgspec.convert(stored, Raft).signature()
                return msgspec.convert(stored, cls)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(f"its signature is damaged ({error!r}). Export the model again.") from error
        raise newer_format("it", version, newest)


def is_signed(metadata: Mapping[str, str]) -> bool:
    """Whether a file is one of our exports."""
    return METADATA_KEY in metadata or _RAFT_1_KEY in metadata
