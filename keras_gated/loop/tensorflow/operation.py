"""The TensorFlow operation that runs a program, registered through TensorFlow's C API for plug-ins.

It runs without Python's lock, and copies nothing. Its first input is the program's number and its threads.
"""

import ctypes
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from gated_kernel.codegen import interface, ir
from gated_kernel.codegen.control import Variable, for_range, if_, return_
from gated_kernel.codegen.interface import MAX_RANK, TENSOR_WORDS
from gated_kernel.codegen.ir import Int, Ints, Pointer, Word, call
from gated_kernel.codegen.routines import pointer_to, routine
from gated_kernel.runtime import jit, memory, program, threads
from gated_kernel.runtime.program import Program
from keras_gated.compat import private_tf

NAME = "KerasGatedLoop"
_ARGUMENTS = {
    "Attr": ["N: int", "M: int"],
    "Input": ["program: int64", "flag: bool", "mask: bool", "operands: N * float"],
    "Output": ["results: M * float"],
}
_CALLED = """AllocateOutput DeleteStatus DeleteTensor Dim GetCode GetInput NewStatus NewTensor NumDims
    NumInputs NumOutputs OpKernelContext_Failure SetOutput SetStatus TensorData""".split()  # noqa: SIM905
_FLOAT, _INVALID_ARGUMENT, _RESOURCE_EXHAUSTED, _INTERNAL = 1, 3, 8, 13


def run(
    code: Program, threads: int, flag: Any, mask: tf.Tensor, operands: Sequence[tf.Tensor]
) -> list[tf.Tensor]:
    """Run a program on its inputs and weights, now or in the graph that is being traced."""
    code.wait()
    inputs = [tf.constant([code.number, threads], tf.int64), tf.convert_to_tensor(flag), mask, *operands]
    return private_tf.run_operation(
        NAME, inputs, [tf.float32] * code.outputs, N=len(operands), M=code.outputs
    )


def register() -> None:
    """Register the operation, unless that is done. TensorFlow aborts the process at a second attempt."""
    with jit.LOCK:
        if failure := _registration():
            raise RuntimeError(failure)


@functools.cache
def _registration() -> str:
    """Why TensorFlow refused the operation. Empty if it did not."""
    library = ctypes.CDLL(
        str(min(Path(tf.sysconfig.get_lib()).glob("libtensorflow_framework.*"), default="none"))
    )

    def invoke(name: str, *arguments: int | str) -> Any:
        function = getattr(library, f"TF_{name}")
        function.restype = ctypes.c_int if name == "GetCode" else ctypes.c_void_p
        return function(*(x.encode() if isinstance(x, str) else ctypes.c_void_p(x) for x in arguments))

    def address(name: str) -> int:
        return ctypes.cast(getattr(library, f"TF_{name}"), ctypes.c_void_p).value or 0

    program.start()
    for name in _CALLED:
        jit.provide(f"TF_{name}", address(name))
    compute, status = jit.address_of(_compute).result(), invoke("NewStatus")
    definition = invoke("NewOpDefinitionBuilder", NAME)
    for kind, specs in _ARGUMENTS.items():
        for spec in specs:
            invoke(f"OpDefinitionBuilderAdd{kind}", definition, spec)
    invoke(
        "OpDefinitionBuilderSetShapeInferenceFunction",
        definition,
        address("ShapeInferenceContextSetUnknownShape"),
    )
    invoke("RegisterOpDefinition", definition, status)
    if not invoke("GetCode", status):
        invoke("RegisterKernelBuilder", NAME, invoke("NewKernelBuilder", NAME, "CPU", 0, compute, 0), status)
    code = invoke("GetCode", status)
    return f"TensorFlow refused the operation, with the code {code}" if code else ""


@routine
def _compute(_kernel: Pointer, context: Pointer) -> None:
    status = call("TF_NewStatus", Pointer)
    inputs = call("TF_NumInputs", Word, context).widened()
    count = inputs + call("TF_NumOutputs", Word, context).widened()
    words = count * (TENSOR_WORDS + 1)
    tensors = Ints.of(f"alloca i64, {words.typed}")
    handles = tensors + count * TENSOR_WORDS
    for index in for_range(words):
        tensors[index] = 0
    _try(context, status, tensors, handles, inputs, count)
    with if_(_failed(status)):
        call("TF_OpKernelContext_Failure", None, context, status)
    for index in for_range(count):
        with if_(~handles[index].equals(0)):
            call("TF_DeleteTensor", None, Pointer.at(handles[index]))
    call("TF_DeleteStatus", None, status)


@routine
def _try(context: Pointer, status: Pointer, tensors: Ints, handles: Ints, inputs: Int, count: Int) -> None:
    def fail(condition: ir.Bool, code: int, message: str, number: ir.Number = 0) -> None:
        with if_(condition):
            call("TF_SetStatus", None, status, Word.like(code), ir.formatted(f"{NAME}: {message}", number))
            return_()

    def stop_if_failed() -> None:
        with if_(_failed(status)):
            return_()

    for index in for_range(inputs):
        call("TF_GetInput", None, context, Word.like(index), handles + index, status)
        stop_if_failed()
        handle, tensor = Pointer.at(handles[index]), tensors + index * TENSOR_WORDS
        tensor[0], tensor[1] = (
            call("TF_TensorData", Pointer, handle),
            call("TF_NumDims", Word, handle).widened(),
        )
        for axis in for_range(ir.minimum(tensor[1], MAX_RANK)):
            tensor[2 + axis] = call("TF_Dim", Int, handle, Word.like(axis))
    flag, given = tensors + TENSOR_WORDS, tensors + 2 * TENSOR_WORDS
    is_sound = tensors[1].equals(1) & tensors[2].equals(2) & flag[1].equals(0)
    fail(~is_sound, _INVALID_ARGUMENT, "the program must be two numbers, and the flag one.")
    number, most_threads = Ints.at(tensors[0])[0], Ints.at(tensors[0])[1]
    entry = program.find(number)
    fail(entry.is_null(), _INVALID_ARGUMENT, "this process has no program %lld.", number)
    wanted = 2 + entry[program.INPUTS] + entry[program.WEIGHTS]
    fits = wanted.equals(inputs) & entry[program.OUTPUTS].equals(count - inputs)
    fail(~fits, _INVALID_ARGUMENT, "the program takes %lld inputs, or has other outputs.", wanted)
    fail(entry[program.FUNCTION].equals(0), _INTERNAL, "the program is not compiled.")

    request = Ints.local(interface.REQUEST_WORDS)
    request[interface.INPUTS], request[interface.OUTPUTS] = given, tensors + inputs * TENSOR_WORDS
    request[interface.WEIGHTS], request[interface.PACKED] = given + entry[program.INPUTS] * TENSOR_WORDS, 0
    request[interface.FLAG] = ir.as_int(~Pointer.at(flag[0])[0].equals(0))
    request[interface.MAX_THREADS] = ir.maximum(1, ir.minimum(most_threads, threads.MAX_THREADS))
    fault = program.measure(entry, request)
    message = (
        "input %lld has a shape that does not fit the others. Check that the layer's sequences, mask "
        "(input 2) and initial state agree in their rows, steps and frame size."
    )
    fail(fault < 0, _INVALID_ARGUMENT, message, 1 - fault)
    no_memory = "there is no memory for another %lld bytes. Use smaller batches or shorter sequences."
    for index in for_range(inputs, count):
        tensor, floats = tensors + index * TENSOR_WORDS, Variable(1)
        for axis in for_range(tensor[1]):
            floats.value *= tensor[2 + axis]
        position, kind, size = Word.like(index - inputs), Word.like(_FLOAT), floats.value * 4
        shape = tensor + 2, Word.like(tensor[1])
        # The saved activations come from the kernel's own memory, whose pages are already there.
        is_saved = (entry[program.SAVES] > 0) & index.equals(count - 1) & (size > 0)
        with if_(is_saved):
            block = memory.take(size)
            fail(block.is_null(), _RESOURCE_EXHAUSTED, no_memory, size)
            free = pointer_to(memory.give_back)
            handles[index] = call("TF_NewTensor", Pointer, kind, *shape, block, size, free, ir.NULL)
            call("TF_SetOutput", None, context, position, Pointer.at(handles[index]), status)
        with if_(~is_saved):
            handles[index] = call("TF_AllocateOutput", Pointer, context, position, kind, *shape, size, status)
        stop_if_failed()
        tensor[0] = call("TF_TensorData", Pointer, Pointer.at(handles[index]))
    lacking = program.execute(entry, request)
    fail(lacking > 0, _RESOURCE_EXHAUSTED, no_memory, lacking)


def _failed(status: Pointer) -> ir.Bool:
    return ~call("TF_GetCode", Word, status).widened().equals(0)
