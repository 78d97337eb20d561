"""A step and its derivative as one traced graph, from which the two compiled loops are cut.

No derivative is written by hand. The step is traced once under a tape. The forward values that the
derivative reads are the ones to save, and each loop replays only its own part of the graph.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_gated import private
from keras_gated.cells.linear import Linear
from keras_gated.cells.recurrence import Recurrence, Tensors
from keras_gated.scan import masks, products

# Results that are cheaper to compute again than to store.
_CHEAP = frozenset(
    {"AddV2", "Sub", "Mul", "Neg", "Tanh", "SelectV2"}
    | {"Cast", "Identity", "Reshape", "ExpandDims", "Split", "SplitV"}
)
# XLA fuses a step's whole arithmetic if it can, and fails to vectorize it when it holds several of these.
_APART = frozenset({"Sigmoid", "Tanh", "Exp", "Softplus", "Elu", "Selu", "Erf"})
# Operations that make zeros of zeros.
_LINEAR = frozenset({"AddN", "Pad", "Reshape", "StridedSlice", "Unpack"})
# Operations that read only their input's shape.
_BLIND = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
# The name scope of one application of a map, and of its derivative.
_SCOPE = "application_{}_of_a_map"


def free_rows(x: tf.Tensor | tf.TensorSpec) -> tf.TensorSpec:
    """The spec of `x` with every axis but the channels free, so that one trace serves all sizes."""
    return tf.TensorSpec([None] * (x.shape.rank - 1) + [x.shape[-1]], x.dtype)


class Program:
    """The traced step. Its attributes are tensors of the traced graph, to be used with `replay`.

    Attributes:
        inputs, state, maps, weights, constants, mask: The step's arguments.
        new_state: Its result.
        applied: For each application of a map, the map's index and its input.
        d_new_state, flipped: The derivative's arguments. The second holds each kernel after `flip`.
        d_inputs, d_state, d_weights: Its results. None where there is no dependence.
        d_applied: For each application of a map, the gradient at its output.
        saved: The forward values that the derivative and the kernels' gradients need.
        idle: The positions in `applied` of the maps whose input is zero when the state is.
        compilable: False if the step has side effects, control flow or tensors from outside.
    """

    def __init__(self, recurrence: Recurrence, state: Tensors, masked: bool) -> None:
        projected = [
            tf.TensorSpec([None] * (x.shape.rank - 2) + [(x if f is None else f.kernel).shape[-1]], dtype)
            for x, f in zip(recurrence.inputs, recurrence.feeds, strict=True)
            for dtype in [(x if f is None else f.kernel).dtype]
        ]
        states = [free_rows(s) for s in state]
        exact = tf.TensorSpec.from_tensor
        self.applied: list[tuple[int, tf.Tensor]] = []

        def trace(*arguments: Any) -> None:
            self.inputs, self.state, maps, self.weights, self.constants, self.mask = arguments[:6]
            self.d_new_state, self.flipped = arguments[6:]
            self.maps = [Linear(m.geometry, *pair) for m, pair in zip(recurrence.maps, maps, strict=True)]
            self._differentiate(recurrence)

        function = tf.function(trace, autograph=False).get_concrete_function(
            projected,
            states,
            [(exact(m.kernel), None if m.bias is None else exact(m.bias)) for m in recurrence.maps],
            [exact(w) for w in recurrence.weights],
            [free_rows(c) for c in recurrence.constants],
            tf.TensorSpec([None], tf.bool) if masked else None,
            states,
            [
                tf.TensorSpec([*k.shape[:-2], k.shape[-1], k.shape[-2]], k.dtype)
                for _, k, _ in recurrence.maps
            ],
        )
        self._function = function  # owns the graph
        self._operations = function.graph.get_operations()
        definition = function.graph.as_graph_def()
        self.compilable = not (
            function.captured_inputs
            or definition.library.function
            or any(op.op_def.is_stateful for op in self._operations)
        )
        self._alias = _aliases(self._operations)
        self.saved = self._choose_saved()
        self.idle = self._find_idle()
        results = tf.nest.flatten([self.new_state, self.d_inputs, self.d_state, self.d_weights, self.applied])
        self._key = (
            definition.SerializeToString(deterministic=True),
            *(getattr(t, "name", t) for t in results),
        )

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        """Programs are equal if they compute the same, so that like layers share their compiled loops."""
        return isinstance(other, Program) and self._key == other._key

    def _differentiate(self, recurrence: Recurrence) -> None:
        outputs: list[tf.Tensor] = []

        def recorded(index: int) -> Any:
            def apply(x: tf.Tensor) -> tf.Tensor:
                scope = _SCOPE.format(len(self.applied))
                self.applied.append((index, x))
                outputs.append(products.apply_in_loop(self.maps[index], self.flipped[index], x, scope))
                tape.watch(outputs[-1])
                return outputs[-1]

            return apply

        sources = [[x for x in self.inputs if x.dtype.is_floating], self.state, self.weights]
        with tf.GradientTape() as tape:
            tape.watch(sources)
            maps = [recorded(index) for index in range(len(self.maps))]
            new, _ = recurrence.step(self.inputs, self.state, maps, self.weights, self.constants)
            self.new_state = [tf.identity(s) for s in masks.hold(self.mask, new, self.state)]
        gradients = tape.gradient(self.new_state, [*sources, outputs], self.d_new_state)
        dense = tf.nest.map_structure(lambda g: g if g is None else tf.convert_to_tensor(g), gradients)
        floating, self.d_state, self.d_weights, self.d_applied = dense
        self.d_inputs = [floating.pop(0) if x.dtype.is_floating else None for x in self.inputs]

    def canonical(self, tensor: tf.Tensor) -> tf.Tensor:
        """The first tensor of the graph that always has this one's value."""
        return self._alias.get(tensor.name, tensor)

    def _reads(self, op: tf.Operation) -> list[tf.Tensor]:
        return [] if op.type in _BLIND else [self.canonical(t) for t in op.inputs]

    def _downstream(self, sources: Iterable[tf.Tensor]) -> set[str]:
        """The names of the tensors whose values depend on `sources`."""
        names = {t.name for t in sources}
        for op in self._operations:
            if any(t.name in names for t in self._reads(op)):
                names.update(t.name for t in op.outputs)
        return names

    def _find_idle(self) -> set[int]:
        zero = {s.name for s in self.state}
        for op in self._operations:
            known = [t.name in zero for t in self._reads(op) if t.dtype.is_floating]
            if any(known) and (op.type == "Mul" or (op.type in _LINEAR and all(known))):
                zero.update(t.name for t in op.outputs)
        return {n for n, (_, x) in enumerate(self.applied) if self.canonical(x).name in zero}

    def _choose_saved(self) -> list[tf.Tensor]:
        varying = self._downstream([*self.inputs, *self.state])
        backward = self._downstream(self.d_new_state)
        kept = {self.canonical(x).name for _, x in self.applied}
        gradients = tf.nest.flatten([self.d_inputs, self.d_state, self.d_weights, self.d_applied])
        needed = {self.canonical(g).name for g in gradients if g is not None}
        # Factors such as 1 - z belong to the derivative, although no gradient has reached them yet.
        forward = {self.canonical(s).name for s in self.new_state}
        for op in reversed(self._operations):
            outputs = {t.name for t in op.outputs}
            if outputs & forward:
                forward |= outputs | {t.name for t in self._reads(op)}
            elif outputs & needed:
                needed.update(t.name for t in self._reads(op))
        saved, at_hand = [], set()
        for op in self._operations:
            cheap = op.type in _CHEAP and all(t.name in at_hand for t in self._reads(op))
            for tensor in op.outputs:
                name = tensor.name
                wanted = name in needed and name not in backward and (name in forward or not op.inputs)
                if name in kept or (wanted and name in varying and not cheap):
                    saved.append(tensor)
                elif name in varying and not cheap:
                    continue
                at_hand.add(name)
        return saved

    def replay(
        self, wanted: Sequence[tf.Tensor], given: Mapping[str, tf.Tensor], at_zero: tf.Tensor | None
    ) -> list[tf.Tensor]:
        """Compute `wanted` in the current graph, from tensors that stand in for those named in `given`.

        Where `at_zero` is true, the state is zero and needs no gradient, so the idle maps do not run.
        """
        values = dict(given)
        needed = {self.canonical(t).name for t in wanted} - values.keys()
        operations = []
        for op in reversed(self._operations):
            if any(t.name in needed for t in op.outputs):
                operations.append(op)
                needed.update({self.canonical(t).name for t in op.inputs} - values.keys())
        idle = [] if at_zero is None else [_SCOPE.format(n) for n in self.idle]
        for op in reversed(operations):
            inputs = [values[self.canonical(t).name] for t in op.inputs]
            results = _copy(op, inputs)
            if op.type in _APART:
                results = private.optimization_barrier(*results)
            elif op.type in ("MatMul", "Conv2D") and any(scope in op.name for scope in idle):
                zeros = functools.partial(tf.zeros, tf.shape(results[0]), results[0].dtype)
                results = [tf.cond(at_zero, zeros, lambda op=op, inputs=inputs: _copy(op, inputs)[0])]
            for original, tensor in zip(op.outputs, results, strict=True):
                tensor.set_shape(original.shape)
                values.setdefault(original.name, tensor)
        return [values[self.canonical(t).name] for t in wanted]


def _copy(op: tf.Operation, inputs: Tensors) -> Tensors:
    graph, types = tf.compat.v1.get_default_graph(), [t.dtype for t in op.outputs]
    return graph.create_op(op.type, inputs, types, attrs=dict(op.node_def.attr)).outputs


def _aliases(operations: Sequence[tf.Operation]) -> dict[str, tf.Tensor]:
    """Map each tensor to an earlier one of the same value, so that no value is stored twice."""
    alias: dict[str, tf.Tensor] = {}
    seen: dict[Any, tf.Operation] = {}
    for op in operations:
        inputs = [alias.get(t.name, t) for t in op.inputs]
        same: Sequence[tf.Tensor] = ()
        if op.type in ("Identity", "IdentityN"):
            same = inputs
        elif op.type == "Reshape" and _undoes_no_broadcast(op):
            same = [alias.get(source.name, source) for source in [op.inputs[0].op.inputs[0]]]
        elif op.type != "Placeholder":
            attributes = sorted((k, v.SerializeToString()) for k, v in op.node_def.attr.items())
            same = seen.setdefault((op.type, *attributes, *(t.name for t in inputs)), op).outputs
        alias.update((t.name, s) for t, s in zip(op.outputs, same, strict=False))
    return alias


def _undoes_no_broadcast(reshape: tf.Operation) -> bool:
    """Whether this is the sum and reshape that a tape adds in case free axes were broadcast."""
    total = reshape.inputs[0].op
    if total.type != "Sum" or total.inputs[1].op.type != "BroadcastGradientArgs":
        return False
    before, after = total.inputs[0].shape, reshape.outputs[0].shape
    return before.rank is not None and before[-1:].is_fully_defined() and before == after
