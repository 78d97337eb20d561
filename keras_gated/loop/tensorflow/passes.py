"""The kernel as a back end: from a run to its two compiled passes."""

import functools

import tensorflow as tf

from gated_kernel.graph.step import StepGraph
from gated_kernel.runtime import program
from gated_kernel.runtime.program import Program
from keras_gated.common.tensors import Tensor, Tensors
from keras_gated.loop import plain
from keras_gated.loop.interface import Run
from keras_gated.loop.tensorflow import operation
from keras_gated.loop.tensorflow.operands import arranged, options_of
from keras_gated.loop.tensorflow.portable import Passes
from serving.cores import usable_cores


def thread_count() -> int:
    """The cores that the process may use, or fewer if TensorFlow was told to use fewer."""
    return tf.config.threading.get_intra_op_parallelism_threads() or usable_cores()


class KernelPasses(Passes):
    """Each pass is compiled when it is first needed."""

    saves_activations = True

    def __init__(self, form: Run, step: StepGraph) -> None:
        super().__init__(form, plain.loop)
        self._step, self._numbers, self._threads = step, program.numbers_of(step), thread_count()

    @functools.cached_property
    def forward_program(self) -> Program:
        return program.build(self._step, options_of(self.form), "forward")

    @functools.cached_property
    def backward_program(self) -> Program:
        return program.build(self._step, options_of(self.form), "backward")

    def start(self, name: str) -> list[Program]:
        return [self.forward_program] if name == "forward" else [self.forward_program, self.backward_program]

    def failure(self, name: str) -> str:
        errors = [code.function.exception() for code in self.start(name)]
        return next((f"the kernel could not be compiled ({error})" for error in errors if error), "")

    def forward_calls(self) -> int:
        return self.forward_program.calls

    def forward(self, save: Tensor, mask: Tensor, *operands: Tensor) -> list[Tensor]:
        return self._run(self.forward_program, save, mask, operands)

    def backward(self, to_inputs: Tensor, mask: Tensor, *arguments: Tensor) -> list[Tensor]:
        operands, (*d_results, given) = arguments[: self.size], arguments[self.size :]
        saved = given
        if not given.shape[0]:  # it is empty if the forward pass was the plain one, or saw no tape
            is_there = tf.size(given, tf.int64) > 0
            saved = tf.cond(
                is_there, lambda: given, lambda: self.forward(tf.constant(True), mask, *operands)[-1]
            )
        return self._run(self.backward_program, to_inputs, mask, operands, *d_results, saved)

    def _run(
        self, code: Program, flag: Tensor, mask: Tensor, operands: Tensors, *more: Tensor
    ) -> list[Tensor]:
        inputs, parameters = arranged(self.form, operands)
        weights = [tf.constant(self._numbers), *parameters]
        return operation.run(code, self._threads, flag, mask, [*inputs, *more, *weights])
