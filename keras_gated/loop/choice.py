"""Chooses the back end that runs a cell, and says why."""

from __future__ import annotations  # `inspect.signature` would look up the names that are not imported

import dataclasses
import functools
from collections.abc import Callable
from copy import replace
from typing import TYPE_CHECKING, NamedTuple

import keras

import gated_kernel
from gated_kernel.graph import serialization
from gated_kernel.graph.step import StepGraph
from keras_gated.common.tensors import ON_TENSORFLOW
from keras_gated.compat import private
from keras_gated.loop import cudnn, plain
from keras_gated.loop.interface import Loop, Run

if ON_TENSORFLOW:
    import tensorflow as tf

    from keras_gated.compat import private_tf
    from keras_gated.loop.tensorflow import recording, tracing
    from keras_gated.loop.tensorflow.portable import Accelerated, Passes
    from keras_gated.loop.tensorflow.translations import UnsupportedError

if TYPE_CHECKING:
    from keras_gated.loop.tensorflow.passes import KernelPasses

FOREIGN_CELL = "its cell is not a `kg.Cell`, or has its own `call`"
_XLA = "XLA compiles the function as a whole"


class Choice(NamedTuple):
    """A back end: "kernel", "cuDNN" or "plain loop". `passes` are the kernel's, if it is that."""

    name: str
    reason: str
    loop: Loop
    passes: KernelPasses | None = None


def on_gpu() -> bool:
    """Whether TensorFlow will place the operations that are made now on a GPU."""
    return bool(tf.config.get_visible_devices("GPU")) and private_tf.requested_device() in (None, "GPU")


def choose(run: Run) -> Choice:
    """The fastest back end that gives the right result, and the right derivatives, here."""
    fusable = run.use_cudnn and not run.unroll and cudnn.supports(run.recurrence.cell)
    if not ON_TENSORFLOW:
        backend = keras.backend.backend()
        if fusable and run.mask is None and (backend == "torch" or private.has_cudnn()):
            return Choice("cuDNN", f"Keras has a fused function on {backend}", cudnn.loop)
        return _plain(f"the kernel needs TensorFlow, and Keras's backend is {backend}")
    if obstacle := _obstacle(run):
        return _plain(obstacle)
    if private_tf.inside_xla():
        return _from_step(run, "XLA", _for_xla)
    if on_gpu():
        if not fusable:
            return _plain("it is on a GPU, and cuDNN lacks these equations or was turned off")
        if (key := _key(run, "GPU")) not in run.recurrence.cache:
            run.recurrence.cache[key] = Accelerated(Passes(_form_of(run), cudnn.loop), "GPU")
        return Choice("cuDNN", "it is on a GPU", run.recurrence.cache[key])
    if run.state[0].dtype != tf.float32:
        return _plain(f"the kernel computes in float32, and the layer in {run.state[0].dtype.name}")
    if obstacle := _start_kernel():
        return _plain(obstacle)
    return _from_step(run, "CPU", _kernel)


def _plain(reason: str) -> Choice:
    return Choice("plain loop", reason, plain.loop)


def _obstacle(run: Run) -> str:
    """Why only the plain loop will do, on any device."""
    if run.recurrence.cell is None:
        return FOREIGN_CELL
    if run.recurrence.has_effects:
        return "its step changes something in Python, such as an attribute or a random generator"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "TensorFlow is in its graph mode of version 1"
    if isinstance(
        tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy | tf.distribute.TPUStrategy
    ):
        return "the graph runs in other processes"
    if private_tf.has_tangents(list(map(tf.convert_to_tensor, run.operands()))):
        return "a forward derivative is being taken"
    return ""


@functools.cache
def _start_kernel() -> str:
    """Why no kernel can run in this process. Empty if they can."""
    if obstacle := gated_kernel.obstacle():
        return obstacle
    try:
        from keras_gated.loop.tensorflow import operation  # LLVM is slow to load, and many programs need none

        operation.register()
    except Exception as error:
        return gated_kernel.cannot_start(error)
    return ""


def _for_xla(form: Run, step: StepGraph) -> Choice:
    """A tape outside XLA cannot hold a loop's intermediates, so for it the gradient repeats the loop."""
    return Choice("plain loop", _XLA, Accelerated(Passes(form, plain.loop), None))


def _kernel(form: Run, step: StepGraph) -> Choice:
    from keras_gated.loop.tensorflow.passes import KernelPasses

    passes = KernelPasses(form, step)
    reason = "it is on the CPU, and the kernel has every operation of its step"
    return Choice("kernel", reason, Accelerated(passes, "CPU"), passes)


def _from_step(run: Run, device: str, make: Callable[[Run, StepGraph], Choice]) -> Choice:
    """What `make` gives for the step as it is now. Unless it is known not to change, it is recorded again."""
    cache, key = run.recurrence.cache, _key(run, device)
    known, choice = cache.get(key, (None, None))
    if choice and run.recurrence.is_builtin:
        return choice
    try:
        recorded, step, fingerprint = _record(run)
        if fingerprint != known:
            if not run.recurrence.is_builtin and _record(run)[2] != fingerprint:
                raise UnsupportedError("its step computes something else each time that it is called")
            choice = make(_form_of(recorded), step)
            cache[key] = fingerprint, choice
    except UnsupportedError as error:
        choice = _plain(_XLA if device == "XLA" else str(error))
        cache[key] = None, choice
        return choice
    if run.recurrence.is_builtin:
        return choice
    return choice._replace(loop=lambda _: choice.loop(recorded))


def _record(run: Run) -> tuple[Run, StepGraph, str]:
    """The run with a recording for its step, the step's graph, and what tells that graph from any other."""
    recorded = recording.record(run.recurrence, run.state)
    step = tracing.translate(run.recurrence, recorded)
    fixed = replace(run, recurrence=recorded.applied_to(run.recurrence))
    return fixed, step, repr(serialization.to_plain(step))


def _key(run: Run, device: str) -> tuple[object, ...]:
    """Equal for runs of one cell that can share what is compiled."""
    flags = tuple(getattr(run, field.name) for field in dataclasses.fields(run)[3:])
    return device, run.recurrence.variant, run.state[0].dtype, run.mask is None, flags


def _form_of(run: Run) -> Run:
    """The run without its tensors, to keep for as long as the cell."""
    return run.with_operands(0, [0] * len(run.operands()))
