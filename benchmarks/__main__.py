"""`python -m benchmarks [PART...]`. Run nothing else meanwhile."""

import importlib
import os
import subprocess
import sys

from benchmarks.measure import peak_flops

PARTS = {
    "dense": "dense.main",
    "epochs": "epochs.main",
    "jobs": "jobs.compare.training",
    "jobs-served": "jobs.compare.serving",
    "startup": "startup.main",
    "memory": "memory.main",
    "cells": "cells.main",
    "plain": "plain.main",
    "conv-lstm": "convolutional.lstm",
    "conv-gru": "convolutional.gru",
    "conv-served": "convolutional.served",
}

if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no part {sorted(unknown)}. Choose from {list(PARTS)}.")
    if len(sys.argv) == 2:
        print(f"\nPeak: {peak_flops() / 1e9:.0f} GFLOP/s")
        module, _, function = PARTS[sys.argv[1]].rpartition(".")
        getattr(importlib.import_module(f"benchmarks.{module}"), function)()
    else:  # a process each, so that no part inherits another's compiled code
        for part in sys.argv[1:] or PARTS:
            subprocess.run([sys.executable, "-m", "benchmarks", part], check=True)
