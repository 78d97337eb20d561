"""The default loop: chooses how to run a recurrence on the compiled passes."""

from typing import Any

import tensorflow as tf

from keras_gated import private
from keras_gated.cells.recurrence import Recurrence, Tensors
from keras_gated.scan import allocator, nests
from keras_gated.scan.chunk import Operands, chunk_for
from keras_gated.scan.gradient import differentiable
from keras_gated.scan.loops import loops_for
from keras_gated.scan.passes import Plan, passes_for
from keras_gated.scan.plain import scan_plain
from keras_gated.scan.program import Program, free_rows
from keras_gated.switch import Switch

# Up to this many state values, a run of a fixed length is compiled whole.
WHOLE_VALUES = 1 << 20
# Up to this many steps, chunks would be mostly padding, so any fixed length is worth its own compilation.
SHORT = 24
USUAL_BATCH = 32
# Up to this width, a chunk's products are compiled with its loop. See `Chunk`.
NARROW = 128

# Inside `with portable():`, layers use ordinary operations only: no XLA and no cuDNN.
portable = Switch()


def is_portable() -> bool:
    """Whether `portable` is in force, or another library is tracing the model to export it."""
    return bool(portable) or private.inside_exporter()


def scan(
    recurrence: Recurrence,
    state: Tensors,
    mask: tf.Tensor | None,
    *,
    reverse: bool,
    sequences: bool,
    usual_steps: int | None,
    from_zero: bool,
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Like `scan_plain`, on the compiled loops wherever the step allows.

    `usual_steps` is the length that the layer was built for, if any. `from_zero` says that the state
    is a constant zero, which spares the first step its products.
    """
    key = (recurrence.variant, state[0].dtype, mask is None)
    if key not in recurrence.cache:
        program = Program(recurrence, state, masked=mask is not None)
        recurrence.cache[key] = loops_for(program) if program.compilable else None
    if recurrence.cache[key] is None:
        return scan_plain(recurrence, state, mask, reverse=reverse, sequences=sequences)

    allocator.reuse_buffers()
    pairs: list[Any] = [
        tuple(m and (m.kernel, m.bias) for m in maps) for maps in (recurrence.feeds, recurrence.maps)
    ]
    inputs, weights, constants = map(tuple, (recurrence.inputs, recurrence.weights, recurrence.constants))
    operands = Operands(inputs, tuple(state), pairs[0], pairs[1], weights, constants, mask)
    compiled = private.inside_xla()
    steps = inputs[0].shape[1]
    fixed = not tf.executing_eagerly() and bool(steps) and (steps <= SHORT or steps == usual_steps)
    whole = compiled or (fixed and _is_small(inputs[0], state[0]))
    narrow = state[0].shape.rank == 2 and max(x.shape[-1] for x in (*state, inputs[0])) <= NARROW
    form = nests.specs(operands)
    if not whole:  # one trace serves every batch size
        free = nests.each(free_rows, {"inputs": inputs, "state": operands.state, "constants": constants})
        form = form._replace(**free, mask=None if mask is None else tf.TensorSpec([None, None], tf.bool))
        if fixed:
            form = form._replace(
                inputs=tuple(tf.TensorSpec([None, steps, *x.shape[2:]], x.dtype) for x in form.inputs)
            )
    feeds = tuple(feed and feed.geometry for feed in recurrence.feeds)
    fused = not compiled and (whole or narrow)
    chunk = chunk_for(recurrence.cache[key], feeds, fused)
    sharded = not compiled or state[0].shape.is_fully_defined()
    passes = passes_for(
        Plan(chunk, form, reverse, sequences, not whole, sharded, from_zero and not (compiled or fused))
    )

    flat = nests.flatten(operands)
    watched = private.is_watched(flat)
    if tf.executing_eagerly() and not watched:
        results = passes.forward(False)(*flat)
    else:  # a traced function may be differentiated later, by a tape that is not running yet
        to_inputs = not tf.executing_eagerly() or private.is_watched(inputs)
        results = differentiable(passes, recurrence, watched, to_inputs)(*flat)
    shapes = [inputs[0].shape[:2] + state[0].shape[1:]] * sequences + [s.shape for s in state]
    for result, shape in zip(results, shapes, strict=True):
        result.set_shape(shape)
    return list(results[:sequences]), list(results[sequences:])


def _is_small(x: tf.Tensor, state: tf.Tensor) -> bool:
    """Whether to compile a run whole. XLA is slow at a convolution's kernel gradient, so never for those."""
    batch, steps = x.shape[:2]
    return state.shape.rank == 2 and (batch or USUAL_BATCH) * steps * state.shape[-1] <= WHOLE_VALUES
