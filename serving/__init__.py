"""Runs exported models on NumPy and onnxruntime. Never imports TensorFlow."""

import os

# onnxruntime reads this once, when it is imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
