"""A pass of a step as machine code, and the list by which an operation finds it from a number."""

import ctypes
import functools
import hashlib
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import numpy as np

from keras_gated.loop.kernel import control, forward, ir, jit, memory, reverse, threads
from keras_gated.loop.kernel.call import KernelCall, RunOptions
from keras_gated.loop.kernel.graph import StepGraph
from keras_gated.loop.kernel.ir import Target
from keras_gated.loop.kernel.schedule import Schedule

# The fields of an entry of the list, in 8-byte words. The table follows them.
NEXT, NUMBER, FUNCTION, INPUTS, OUTPUTS, KEEPS, CALLS, TABLE = range(8)
PENDING, FAILED = range(2)  # in place of the function's address

_programs: dict[int, "Program"] = {}
_arrays: dict[bytes, np.ndarray] = {}


@dataclass(frozen=True)
class Program:
    """An entry of the list. Entries are a kilobyte or two, and stay for as long as the process."""

    words: np.ndarray

    @property
    def number(self) -> int:
        """What a graph knows the program by: a digest of what it computes, and no address."""
        return int(self.words[NUMBER])

    @property
    def outputs(self) -> int:
        return int(self.words[OUTPUTS])


def calls() -> int:
    """How many times any program has run."""
    return sum(int(program.words[CALLS]) for program in list(_programs.values()))


@functools.cache
def head() -> Any:
    """The word that holds the address of the list's first entry."""
    jit.host()
    memory.start()
    word = ctypes.c_int64(0)
    jit.provide("kg.programs", ctypes.addressof(word))
    return word


def build(
    step: StepGraph, schedule: Schedule, options: RunOptions, is_reverse: bool, target: Target
) -> Program:
    """Write a pass, start to compile it unless a layer like this one has, and add it to the list."""
    with jit.LOCK:
        first = head()
        threads.start(options.threads)
        values = np.array([*step.numbers, *[0] * 16], np.float32)
        numbers = _arrays.setdefault(values.tobytes(), values)
        module = ir.Module(target)
        with control.function(module, "kernel", [ir.Pointer] * 3, ir.Int) as parameters:
            call = KernelCall(step, schedule, options, numbers.ctypes.data, parameters, is_reverse)
            inputs = (reverse if is_reverse else forward).write(call)
        digest = hashlib.blake2b(repr((module.text(), target, call.table.values[1:], step.numbers)).encode())
        number = int.from_bytes(digest.digest()[:7])
        if number not in _programs:
            function = jit.compile_function(module, "kernel")
            fields = [first.value, number, PENDING, inputs, call.count - inputs, not is_reverse, 0]
            _programs[number] = own = Program(np.array([*fields, *call.table.values], np.int64))
            first.value = own.words.ctypes.data
            function.add_done_callback(functools.partial(_finish, own))
        return _programs[number]


def _finish(program: Program, function: Future[int]) -> None:
    program.words[FUNCTION] = FAILED if function.exception() else function.result()
    function.result()  # logs a failure
