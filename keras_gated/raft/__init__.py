"""RAFT optical flow (Teed and Deng 2020) on the convolutional GRU cells."""

from keras_gated.raft.losses import EndPointError, OutlierRate, SequenceLoss
from keras_gated.raft.model import RAFT
from keras_gated.raft.synthetic import moving_textures

__all__ = ["RAFT", "EndPointError", "OutlierRate", "SequenceLoss", "moving_textures"]
