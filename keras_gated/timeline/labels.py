"""Labels each tensor of a traced graph with how it depends on the steps of the model's inputs."""

import enum
from collections.abc import Iterable

import tensorflow as tf

_ELEMENTWISE = frozenset(
    """Abs AddV2 AddN BiasAdd Cast ClipByValue Cos DivNoNan Elu Equal Erf Exp Floor Greater GreaterEqual
    Identity IdentityN LeakyRelu Less LessEqual Log Log1p LogicalAnd LogicalNot LogicalOr Maximum
    Minimum Mul Neg NotEqual Pow RealDiv Relu Relu6 Round Rsqrt SelectV2 Selu Sigmoid Sign Sin
    Softplus Softsign Sqrt Square SquaredDifference StopGradient Sub Tanh""".split()  # noqa: SIM905
)


class Kind(enum.IntEnum):
    """Labels of tensors without a time axis that we can follow, from the most harmless to the least."""

    STATIC = 0  # depends on no sequence
    SUMMARY = 1  # depends on whole sequences, but not on their padding
    OPAQUE = 2  # may depend on anything


class Clock:
    """Labels tensors whose axis 1 is the steps of an input. Clocks whose tensors meet become one."""

    def __init__(self, lengths: tf.Tensor | None) -> None:
        self.lengths = lengths
        self._merged: Clock | None = None

    @property
    def root(self) -> "Clock":
        """The clock that stands for all those merged with this one."""
        return self._merged.root if self._merged else self

    def merge(self, other: "Clock") -> None:
        """Note that the two clocks have the same number of steps in every row."""
        if other.root is not self.root:
            other.root._merged = self.root


Label = Kind | Clock


class Labels:
    """Labels given by hand, and those that follow from them through operations that treat steps alike."""

    def __init__(self) -> None:
        self._known: dict[object, Label] = {}
        self._graph = tf.compat.v1.get_default_graph()
        self.summary_meets_steps = False

    def set(self, tensor: tf.Tensor, label: Label) -> None:
        """Label a tensor."""
        self._known[tensor.ref()] = label

    def of(self, tensor: object) -> Label:
        """A tensor's label."""
        if not tf.is_symbolic_tensor(tensor):
            return Kind.STATIC
        pending: list[tf.Tensor] = [tensor]
        while pending:  # graphs are deeper than Python's stack
            top = pending[-1]
            unknown = (
                [] if top.ref() in self._known else [t for t in top.op.inputs if t.ref() not in self._known]
            )
            if unknown:
                pending += unknown
            elif pending.pop().ref() not in self._known:
                self.set(top, self._infer(top))
        return self._known[tensor.ref()]  # type: ignore[attr-defined]

    def join(self, tensors: Iterable[tf.Tensor], rank: int | None) -> Label:
        """The label of a result of this rank that is computed step by step from `tensors`."""
        labelled = [(t, self.of(t)) for t in tensors]
        clocks = [label for _, label in labelled if isinstance(label, Clock)]
        worst = max((label for _, label in labelled if isinstance(label, Kind)), default=Kind.STATIC)
        if not clocks or worst is Kind.OPAQUE:
            return worst
        for tensor, label in labelled:
            if rank is None or tensor.shape.rank is None:
                return Kind.OPAQUE
            axis = tensor.shape.rank - rank + 1  # the one that broadcasting lays over time
            if axis != 1 if isinstance(label, Clock) else axis >= 0 and tensor.shape[axis] != 1:
                return Kind.OPAQUE
        self.summary_meets_steps |= worst is Kind.SUMMARY
        for clock in clocks:
            clocks[0].merge(clock)
        return clocks[0]

    def _infer(self, tensor: tf.Tensor) -> Label:
        op, rank = tensor.op, tensor.shape.rank
        if op.type == "Placeholder" and tensor.dtype != tf.resource:
            return Kind.STATIC if tensor.graph is self._graph else Kind.OPAQUE  # inside a user's own loop
        labels = [self.of(t) for t in op.inputs]
        if not any(isinstance(label, Clock) for label in labels):
            return self.join(op.inputs, rank)
        if op.type in _ELEMENTWISE:
            return self.join(op.inputs, rank)
        if op.type in ("ConcatV2", "ExpandDims") and rank:
            axis = tf.get_static_value(op.inputs[-1])
            if axis is not None and axis % rank > 1:
                return self.join(op.inputs[:-1], op.inputs[0].shape.rank)
        return Kind.OPAQUE
