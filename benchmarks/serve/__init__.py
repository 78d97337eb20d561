"""Benchmarks of the `serving` package: `python -m benchmarks.serve [PART...]`."""

import serving  # noqa: F401 (turns onnxruntime's telemetry off, here and in the peers)
