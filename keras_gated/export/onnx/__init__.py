"""Lowers a traced model to ONNX."""
