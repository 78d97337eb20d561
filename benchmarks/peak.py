"""Prints the machine's limit in float32 operations a second: fused multiply-adds on every core."""

import ctypes
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from gated_kernel.codegen.control import Variable, for_range
from gated_kernel.codegen.ir import Int
from gated_kernel.codegen.routines import routine
from gated_kernel.codegen.vectors import Floats
from gated_kernel.runtime import jit
from serving.cores import usable_cores

CHAINS, TURNS = 12, 10**7


@routine
def multiply_and_add(values: Floats, turns: Int) -> None:
    factor, sums = values.load(), [Variable((values + chain).load()) for chain in range(CHAINS)]
    for _ in for_range(turns):
        for total in sums:
            total.value = total.value * factor + factor
    values.store(sum(total.value for total in sums))


if __name__ == "__main__":
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)(jit.address_of(multiply_and_add).result())
    cores, times = usable_cores(), []
    with ThreadPoolExecutor(cores) as pool:
        for _ in range(12):
            buffers, start = np.zeros((cores, 64), np.float32), time.perf_counter()
            list(pool.map(lambda row: run(row.ctypes.data, TURNS), buffers))
            times.append(time.perf_counter() - start)
    print(2 * jit.host().lanes * CHAINS * TURNS * cores / min(times))
