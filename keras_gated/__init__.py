"""Gated recurrent layers for Keras 3 on TensorFlow.

Importing the package registers its layers, which loading a .keras file needs.
"""

from typing import TYPE_CHECKING, Any

import keras

from keras_gated import datasets, plots
from keras_gated.cells.base import Cell
from keras_gated.cells.conv import ConvGRUCell, ConvLSTMCell, SepConvGRUCell
from keras_gated.cells.convolutional import Convolutional
from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.cells.simple import SimpleRNNCell
from keras_gated.common.tensors import ON_TENSORFLOW
from keras_gated.inspection.explain import explain
from keras_gated.layers.attention import AttentionPooling
from keras_gated.layers.bidirectional import Bidirectional
from keras_gated.layers.conv_gru import ConvGRU1D, ConvGRU2D, ConvGRU3D, SepConvGRU2D
from keras_gated.layers.conv_lstm import ConvLSTM1D, ConvLSTM2D, ConvLSTM3D
from keras_gated.layers.crf import CRF
from keras_gated.layers.dense import GRU, LSTM, SimpleRNN
from keras_gated.layers.rnn import RNN, reset_states
from keras_gated.layers.time_distributed import TimeDistributed
from keras_gated.loading.files import load_model
from keras_gated.tables.dataset import TableDataset
from keras_gated.weights.arrays import load_arrays
from keras_gated.weights.pytorch import load_torch_weights

if TYPE_CHECKING or ON_TENSORFLOW:
    from keras_gated.export.api import export_litert, export_onnx, export_saved_model
    from keras_gated.inspection.trace import gradient_flow, trace
    from keras_gated.raft.model import RAFT
    from keras_gated.training.trainer import Trainer
    from keras_gated.weights.convert import convert
else:

    def _needs_tensorflow(name: str) -> Any:
        def refuse(*args: Any, **kwargs: Any) -> None:
            raise RuntimeError(
                f"`kg.{name}` needs TensorFlow, and Keras's backend is {keras.backend.backend()}. "
                "Save the model as a .keras file, and load it in a process with KERAS_BACKEND=tensorflow."
            )

        refuse.from_checkpoint = refuse
        return refuse

    export_litert, export_onnx, export_saved_model = map(
        _needs_tensorflow, ("export_litert", "export_onnx", "export_saved_model")
    )
    gradient_flow, trace, RAFT, Trainer, convert = map(
        _needs_tensorflow, ("gradient_flow", "trace", "RAFT", "Trainer", "convert")
    )

__all__ = [
    "CRF", "GRU", "LSTM", "RAFT", "RNN", "AttentionPooling", "Bidirectional", "Cell", "ConvGRU1D",
    "ConvGRU2D", "ConvGRU3D", "ConvGRUCell", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D", "ConvLSTMCell",
    "Convolutional", "GRUCell", "LSTMCell", "SepConvGRU2D", "SepConvGRUCell", "SimpleRNN", "SimpleRNNCell",
    "TableDataset", "TimeDistributed", "Trainer", "convert", "datasets", "explain", "export_litert",
    "export_onnx", "export_saved_model", "gradient_flow", "load_arrays", "load_model", "load_torch_weights",
    "plots", "reset_states", "trace",
]  # fmt: skip
