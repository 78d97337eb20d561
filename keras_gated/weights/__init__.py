"""Gate orders, and converters from Keras, PyTorch and plain arrays."""
