"""Gated recurrent layers for Keras 3 on TensorFlow."""

from keras_gated.cells.base import Cell
from keras_gated.cells.conv import ConvGRUCell, ConvLSTMCell, Convolutional, SepConvGRUCell
from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.cells.simple import SimpleRNNCell
from keras_gated.export.onnx_file import export_onnx
from keras_gated.export.saved_model import export_saved_model
from keras_gated.layers.bidirectional import Bidirectional
from keras_gated.layers.named import *
from keras_gated.layers.rnn import RNN
