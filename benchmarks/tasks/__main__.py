"""Runs the named parts, or all of them. Run nothing else meanwhile."""

import importlib
import os
import sys

PARTS = ("denoiser", "tagger", "translator", "sizes")

if __name__ == "__main__":
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    if unknown := set(sys.argv[1:]) - set(PARTS):
        sys.exit(f"There is no part {sorted(unknown)}. Choose from {list(PARTS)}.")
    for part in sys.argv[1:] or PARTS:
        importlib.import_module(f"benchmarks.tasks.{part}").main()
