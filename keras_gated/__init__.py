"""Gated recurrent layers for Keras 3 on TensorFlow."""

from keras_gated.api import *  # noqa: F403
from keras_gated.api import __all__ as __all__
