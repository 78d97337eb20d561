"""Stock Keras layers and models as ours."""

from typing import Any

from keras import layers

from keras_gated.cells.gru import GRUCell
from keras_gated.cells.lstm import LSTMCell
from keras_gated.cells.simple import SimpleRNNCell
from keras_gated.layers.bidirectional import Bidirectional
from keras_gated.layers.conv_lstm import ConvLSTM1D, ConvLSTM2D, ConvLSTM3D
from keras_gated.layers.dense import GRU, LSTM, SimpleRNN
from keras_gated.layers.rnn import RNN

_LAYERS = SimpleRNN, LSTM, GRU, ConvLSTM1D, ConvLSTM2D, ConvLSTM3D, RNN, Bidirectional
TWINS: dict[type, Any] = {
    getattr(layers, ours.__name__): ours for ours in (*_LAYERS, SimpleRNNCell, LSTMCell, GRUCell)
}


def has_twin(layer: Any) -> bool:
    """Whether we have a layer that does what this one does. A subclass may do anything else."""
    return type(layer) in TWINS


def twin(layer: Any, **changes: Any) -> Any:
    """An unbuilt layer of ours with a stock layer's configuration, or else an unbuilt copy."""
    config = layer.get_config() | changes
    if not has_twin(layer):
        return type(layer).from_config(config)
    if isinstance(layer, layers.RNN | layers.Bidirectional):
        config["stock_masking"] = not layer.supports_masking
    if type(layer) is layers.RNN:
        return RNN(**config | {"cell": twin(layer.cell)})
    if type(layer) is layers.Bidirectional:
        halves = {"layer": twin(layer.forward_layer), "backward_layer": twin(layer.backward_layer)}
        return Bidirectional(**config | halves)
    return TWINS[type(layer)].from_config(config)
