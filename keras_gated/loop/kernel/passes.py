"""The kernel as a back end: from a run to its two compiled passes."""

import functools

import tensorflow as tf

from keras_gated.loop import plain
from keras_gated.loop.interface import Run
from keras_gated.loop.kernel import jit, operation, program, threads, tracing
from keras_gated.loop.kernel.call import RunOptions
from keras_gated.loop.kernel.program import Program
from keras_gated.loop.kernel.schedule import schedules
from keras_gated.loop.portable import Passes
from keras_gated.tensors import Tensor
from serving.cores import usable_cores


@functools.cache
def platform_obstacle() -> str:
    """Why no kernel can run in this process. Empty if they can."""
    try:
        operation.register()
        threads.start(1)
    except (OSError, AttributeError, RuntimeError) as error:
        return f"the kernel cannot be registered on this system ({error})"
    return ""


def thread_count() -> int:
    """The cores that the process may use, or fewer if TensorFlow was told to use fewer."""
    return min(tf.config.threading.get_intra_op_parallelism_threads() or usable_cores(), threads.MAX_THREADS)


class KernelPasses(Passes):
    """Each pass is compiled when it is first needed. Raises UnsupportedError if the step has no kernel."""

    keeps_in_a_tensor = True

    def __init__(self, form: Run, like: Run) -> None:
        super().__init__(form, plain.loop)
        self._step = tracing.trace(like.recurrence, like.state)
        self._schedules = schedules(self._step)
        flags = form.mask is not None, form.reverse, form.sequences, form.zero_masked, form.from_zero
        self._options, self._target = RunOptions(*flags, thread_count()), jit.host()

    @functools.cached_property
    def forward_program(self) -> Program:
        return program.build(self._step, self._schedules[0], self._options, False, self._target)

    @functools.cached_property
    def reverse_program(self) -> Program:
        return program.build(self._step, self._schedules[1], self._options, True, self._target)

    def forward(self, keep: Tensor, mask: Tensor, *operands: Tensor) -> list[Tensor]:
        return operation.run(self.forward_program, keep, mask, operands)

    def reverse(self, to_inputs: Tensor, mask: Tensor, *arguments: Tensor) -> list[Tensor]:
        *others, kept = arguments
        if not kept.shape[0]:  # it is empty if the forward pass was the plain one, or saw no tape
            given = kept
            kept = tf.cond(
                tf.size(given, tf.int64) > 0,
                lambda: given,
                lambda: self.forward(True, mask, *others[: self.size])[-1],
            )
        return operation.run(self.reverse_program, to_inputs, mask, [*others, kept])
