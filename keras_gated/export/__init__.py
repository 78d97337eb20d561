"""SavedModel and ONNX export, each checked against Keras."""
