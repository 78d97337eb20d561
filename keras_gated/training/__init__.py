"""The GradientTape trainer, and batching by length."""
