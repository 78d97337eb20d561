"""Published results, trained with `Trainer` and scored through the exported ONNX file."""

import os
from pathlib import Path

from benchmarks.measure import ROOT

WORK = ROOT / "build" / "published"


def data_file(name: str) -> Path:
    """A file under the folder that KERAS_GATED_DATA names."""
    path = Path(os.environ.get("KERAS_GATED_DATA", "data"), "sequences", name)
    if not path.exists():
        raise SystemExit(f"There is no {path}. docs/results.md says where the data comes from.")
    return path
