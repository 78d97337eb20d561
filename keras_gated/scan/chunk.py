"""The work on one chunk of one shard.

Only what must go step by step is in the compiled loops. The input is projected in one product before
the forward loop, and each kernel's gradient is one product after the reverse loop.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_gated.cells.linear import Geometry, Linear
from keras_gated.cells.recurrence import Tensors
from keras_gated.scan import nests
from keras_gated.scan.loops import Fixed, Loops
from keras_gated.scan.products import Pair, project, project_back, weight_gradients
from keras_gated.tensors import dimensions, fold, swap


class Operands(NamedTuple):
    """The tensors of a `Recurrence`, with the state and the mask. Maps are (kernel, bias) pairs.

    `from_zero` is true for a chunk whose state is zero and needs no gradient. It is None if none is.
    """

    inputs: Tensors
    state: Tensors
    feeds: Sequence[Pair | None]
    maps: Sequence[Pair]
    weights: Tensors
    constants: Tensors
    mask: tf.Tensor | None
    from_zero: tf.Tensor | None = None


class Chunk:
    """Runs a chunk. Its operands and the outputs' gradients are batch-major, and all else is time-major.

    Args:
        loops: The compiled loops.
        feeds: The geometry of each input's projection.
        fused: Compile the products with the loops, which spares a small run some calls.
    """

    def __init__(self, loops: Loops, feeds: tuple[Geometry | None, ...], fused: bool) -> None:
        self.loops, self.feeds = loops, feeds
        for name in ("forward", "backward") if fused else ():
            setattr(self, name, tf.function(getattr(self, name), jit_compile=True, autograph=False))

    def forward(
        self, given: Operands, length: Any, emit: bool, save: bool
    ) -> tuple[Tensors, Tensors, Tensors]:
        """Return the state, the outputs (a list of one, if `emit`) and the saved values (if `save`).

        `length` is the number of steps in a full chunk, or None if there is only one chunk.
        """
        pairs = zip(given.inputs, self._linears(given), strict=True)
        # The loop adds the biases, where they cost no pass of their own.
        projected = [
            project(feed._replace(bias=None), x, given.mask) if feed else swap(x) for x, feed in pairs
        ]
        biases, steps = [pair and pair[1] for pair in given.feeds], tf.shape(given.inputs[0])[1]
        padded = _padded((projected, nests.each(swap, given.mask)), length, axis=0)
        state, outputs, saved = self.loops.forward(
            *padded, biases, given.state, _fixed(given), steps, emit, save
        )
        return state, outputs if length is None else [y[:steps] for y in outputs], saved

    def backward(
        self,
        given: Operands,
        length: Any,
        flipped: Tensors,
        saved: Tensors,
        d_outputs: Tensors,
        d_state: Tensors,
    ) -> tuple[Tensors, Any, list[tf.Tensor | None]]:
        """Return the gradients of the state, of (feeds, maps, weights), and of the projected inputs.

        `flipped` holds the maps' kernels, after `flip`.
        """
        loops, program = self.loops, self.loops.program
        steps, mask = tf.shape(given.inputs[0])[1], nests.each(swap, given.mask)
        padded = _padded(mask, length, axis=0), _padded(d_outputs, length, axis=1)
        d_state, d_weights, emitted = loops.backward(saved, *padded, d_state, _fixed(given), flipped, steps)
        named = zip([*program.saved, *loops.emitted], [*saved, *emitted], strict=True)
        buffers = {tensor.name: buffer for tensor, buffer in named}

        @functools.cache
        def stored(name: str) -> tf.Tensor:
            return buffers[name] if length is None else buffers[name][:steps]

        def lookup(tensor: tf.Tensor) -> tf.Tensor:
            return stored(program.canonical(tensor).name)

        d_projected = nests.each(lookup, program.d_inputs)
        d_feeds = [
            None if feed is None or d is None else project_back(feed, x, given.mask, d)[1]
            for x, feed, d in zip(given.inputs, self._linears(given), d_projected, strict=True)
        ]
        d_maps: list[Any] = [None] * len(given.maps)
        for n, ((i, x), d) in enumerate(zip(program.applied, program.d_applied, strict=True)):
            if d is not None:
                linear = Linear(program.maps[i].geometry, *given.maps[i])
                skip = given.from_zero is not None and n in program.idle
                zeros = tf.cast(given.from_zero, tf.int32) * dimensions(given.state[0])[0] if skip else None
                d_maps[i] = nests.add(
                    d_maps[i], weight_gradients(linear, fold(lookup(x)), fold(lookup(d)), zeros)
                )
        return d_state, (d_feeds, d_maps, list(d_weights)), d_projected

    def to_inputs(self, given: Operands, d_projected: Sequence[tf.Tensor | None]) -> list[tf.Tensor]:
        """The inputs' gradients. They are never compiled, so TensorFlow can drop them where unused."""
        return [
            project_back(feed, x, given.mask, d)[0]
            for x, feed, d in zip(given.inputs, self._linears(given), d_projected, strict=True)
            if feed is not None and d is not None
        ]

    def _linears(self, given: Operands) -> list[Linear | None]:
        pairs = zip(self.feeds, given.feeds, strict=True)
        return [Linear(geometry, *pair) if geometry and pair else None for geometry, pair in pairs]


chunk_for = functools.lru_cache(maxsize=256)(Chunk)


def _fixed(given: Operands) -> Fixed:
    return Fixed(
        [kernel for kernel, _ in given.maps],
        [bias for _, bias in given.maps],
        given.weights,
        given.constants,
        given.from_zero,
    )


def _padded(tensors: Any, length: Any, axis: int) -> Any:
    """Bring a last, short chunk to the length that the loops were compiled for."""

    def pad(x: tf.Tensor) -> tf.Tensor:
        return tf.pad(x, [[0, length - tf.shape(x)[a] if a == axis else 0] for a in range(x.shape.rank)])

    return tensors if length is None else nests.each(pad, tensors)
