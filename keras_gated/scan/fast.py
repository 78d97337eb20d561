"""The default loop: chooses how to run a recurrence on the compiled passes."""

from typing import Any

import tensorflow as tf

from keras_gated import private
from keras_gated.cells.recurrence import Recurrence, Tensors
from keras_gated.scan import allocator, nests
from keras_gated.scan.chunk import Operands, chunk_for
from keras_gated.scan.gradient import differentiable
from keras_gated.scan.loops import Loops, loops_for
from keras_gated.scan.passes import Plan, passes_for
from keras_gated.scan.plain import scan_plain
from keras_gated.scan.program import Program, free_rows
from keras_gated.scan.winograd import with_fewer_products
from keras_gated.switch import Switch

# Up to this many state values, a run of a fixed length is compiled whole.
WHOLE_VALUES = 1 << 20
# Up to this many steps, chunks would be mostly padding, so any fixed length is worth its own compilation.
SHORT = 24
USUAL_BATCH = 32
# Up to this width, skipping the first step's products gains less than the test costs at the other steps.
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
    recurrence = with_fewer_products(recurrence, state[0])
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
    passes = passes_for(
        _plan(recurrence, recurrence.cache[key], operands, usual_steps, from_zero, reverse, sequences)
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


def _plan(
    recurrence: Recurrence,
    loops: Loops,
    given: Operands,
    usual_steps: int | None,
    from_zero: bool,
    reverse: bool,
    sequences: bool,
) -> Plan:
    (batch, steps), state = given.inputs[0].shape[:2], given.state[0].shape
    compiled, dense = private.inside_xla(), state.rank == 2
    fixed = not tf.executing_eagerly() and bool(steps) and (steps <= SHORT or steps == usual_steps)
    # XLA is slow at a convolution's kernel gradient, so those are never compiled whole by choice.
    small = fixed and dense and (batch or USUAL_BATCH) * steps * state[-1] <= WHOLE_VALUES
    form, chunked = nests.specs(given), not (compiled or small)
    if chunked:  # one trace serves every batch size and frame size
        free = nests.each(
            free_rows, {name: getattr(given, name) for name in ("inputs", "state", "constants")}
        )
        if fixed:
            free["inputs"] = tuple(
                tf.TensorSpec([None, steps, *x.shape[2:]], x.dtype) for x in free["inputs"]
            )
        form = form._replace(
            **free, mask=None if given.mask is None else tf.TensorSpec([None, None], tf.bool)
        )
    feeds = tuple(feed and feed.geometry for feed in recurrence.feeds)
    return Plan(
        chunk_for(loops, feeds, small and not compiled),
        form,
        reverse,
        sequences,
        chunked,
        sharded=not compiled or state.is_fully_defined(),
        from_zero=from_zero and not compiled and not (dense and state[-1] <= NARROW),
    )
