"""Chooses the back end that runs a cell, and says why."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import keras

from keras_gated import private
from keras_gated.loop import cudnn, plain
from keras_gated.loop.interface import Loop, Run
from keras_gated.tensors import ON_TENSORFLOW

if ON_TENSORFLOW:
    import tensorflow as tf

    from keras_gated import private_tf
    from keras_gated.loop.kernel import tracing, translations
    from keras_gated.loop.portable import Accelerated, Passes


class Choice(NamedTuple):
    """A back end: "kernel", "cuDNN" or "plain loop"."""

    name: str
    reason: str
    loop: Loop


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
        return _kept(run, "XLA", lambda form: _for_xla(form, run))
    if on_gpu():
        if not fusable:
            return _plain("it is on a GPU, and cuDNN lacks these equations or was turned off")
        return _kept(
            run,
            "GPU",
            lambda form: Choice("cuDNN", "it is on a GPU", Accelerated(Passes(form, cudnn.loop), "GPU")),
        )
    if run.state[0].dtype != tf.float32:
        return _plain(f"the kernel computes in float32, and the layer in {run.state[0].dtype.name}")
    return _kept(run, "CPU", lambda form: _kernel(form, run))


def _plain(reason: str) -> Choice:
    return Choice("plain loop", reason, plain.loop)


def _obstacle(run: Run) -> str:
    """Why only the plain loop will do, on any device."""
    if run.recurrence.cell is None:
        return "its cell is not a `kg.Cell`"
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return "TensorFlow is in its graph mode of version 1"
    if isinstance(
        tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy | tf.distribute.TPUStrategy
    ):
        return "the graph runs in other processes"
    if private_tf.has_tangents(list(map(tf.convert_to_tensor, run.operands()))):
        return "a forward derivative is being taken"
    return ""


def _for_xla(form: Run, like: Run) -> Choice:
    """A tape outside XLA cannot hold a loop's intermediates, so for it the gradient repeats the loop."""
    choice = _plain("XLA compiles the function as a whole")
    try:
        tracing.trace(like.recurrence, like.state)
    except translations.UnsupportedError:  # the step may not give the same twice
        return choice
    return choice._replace(loop=Accelerated(Passes(form, plain.loop), None))


def _kernel(form: Run, like: Run) -> Choice:
    from keras_gated.loop.kernel import passes  # LLVM is slow to load, and many programs need none

    if obstacle := passes.platform_obstacle():
        return _plain(obstacle)
    try:
        fast = passes.KernelPasses(form, like)
    except translations.UnsupportedError as error:
        return _plain(str(error))
    return Choice(
        "kernel", "it is on the CPU, and the kernel has every operation of its step", Accelerated(fast, "CPU")
    )


def _kept(run: Run, device: str, make: Callable[[Run], Choice]) -> Choice:
    """What is made for runs of one form lives as long as their cell, and holds none of their tensors."""
    own = run.recurrence
    flags = tuple(getattr(run, field.name) for field in dataclasses.fields(run)[3:])
    key = (device, own.variant, run.state[0].dtype, run.mask is None, flags)
    if key not in own.cache:
        own.cache[key] = make(run.with_operands(0, [0] * len(run.operands())))
    return own.cache[key]
