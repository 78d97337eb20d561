"""Keras layers: arguments, state and shapes."""
