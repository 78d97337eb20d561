"""The table of layers that are understood as a whole. Any other is followed through its operations.

| Layer | Its lengths | Padding is kept out by | A stream carries |
|---|---|---|---|
| Recurrent | The same | A mask | Its states |
| Convolution, pooling | By its window | Zeros and a shift (`windows.py`) | The unfinished windows |
| STFTSpectrogram | By its window | As a convolution | The unfinished windows |
| MelSpectrogram | By its stride | Its STFT (`spectra.py`), and each row's own peak | The unfinished frames |
| StringLookup, IntegerLookup | The same | A known value | Nothing |
| TextVectorization | The number of tokens, or the same with a string for each step | Nothing | Nothing |
| Upsampling | A multiple | Nothing | Nothing |
| Cropping, zero padding | Less or more | Zeros | The steps that may be cropped |
| Transposed convolution | A multiple | Zeros | The steps that still overlap (`overlaps.py`) |
| BatchNormalization | The same | A mask, in training | Nothing |
| TimeDistributed | The same | Leaving it out, in training | Nothing |
| One that takes `lengths` | The same, or none | Itself | It cannot stream |

A rule returns the layer's result, annotated, or raises UntrackedError before it has called the layer.
"""

import functools
import inspect
import math
from collections.abc import Callable
from copy import replace
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf
from keras import layers

from keras_gated.analysis import steps
from keras_gated.analysis.annotations import ROWS, SAME, Annotation, TimeAxis, UntrackedError
from keras_gated.analysis.overlaps import Overlap
from keras_gated.analysis.tracker import AxisTracker
from keras_gated.analysis.windows import Apply, Window
from keras_gated.common.tensors import dimensions
from keras_gated.layers.time_distributed import WRAPPERS, each_step
from serving.signature import Resize


@dataclass
class Called:
    """A call of a layer's stand-in, whose attributes may be changed. `run` calls it on another input."""

    tracker: AxisTracker
    layer: Any
    run: Callable[..., Any]
    x: tf.Tensor
    options: dict[str, Any]

    @property
    def annotation(self) -> Annotation:
        return self.tracker[self.x]

    @property
    def time_axis(self) -> TimeAxis:
        """That of an input of (batch, steps, ...)."""
        if self.annotation.time_axis is None:
            raise UntrackedError
        return self.annotation.time_axis

    def spatial(self) -> tuple[int, int, TimeAxis]:
        """The input's one time axis: its place among all axes and among the spatial ones, and itself."""
        axis, time_axis = next(self.annotation.time_axes(), (0, None))
        first = 2 if getattr(self.layer, "data_format", "") == "channels_first" else 1
        is_alone = self.annotation.axes[0] == (ROWS,) and sum(map(bool, self.annotation.axes)) == 2
        if time_axis is None or not is_alone or not 0 <= axis - first < self.x.shape.rank - 2:
            raise UntrackedError
        return axis, axis - first, time_axis

    def result(self, y: tf.Tensor, axis: int, time_axis: TimeAxis, ahead: str = "") -> tf.Tensor:
        axes = ((ROWS,), *((time_axis,) if index == axis else () for index in range(1, y.shape.rank)))
        self.tracker.derive(y, Annotation(axes, ahead=ahead), [self.x])
        return y

    def run_with(self, x: tf.Tensor, **attributes: Any) -> tf.Tensor:
        before = {name: getattr(self.layer, name) for name in attributes}
        vars(self.layer).update(attributes)
        try:
            return self.run(x, **self.options)
        finally:
            vars(self.layer).update(before)


def _slide(
    call: Called, window: Window, lead: int | None, trail: int, resize: Resize, **unpadded: Any
) -> tf.Tensor:
    """`unpadded` has the attributes with which the layer slides its window and no more."""
    (axis, _, time_axis), tracker = call.spatial(), call.tracker
    carry, ahead = None if time_axis.is_whole else tracker.carry, ""
    linear = {"activation": None} if hasattr(call.layer, "activation") else {}
    is_stepwise = window.extent == window.stride == 1 and not lead and not trail
    if lead is None:
        ahead = 'puts zeros first by the whole length (padding="causal" or "valid" would not)'
    elif axis != 1 and not is_stepwise:
        ahead = "slides along steps that are not on axis 1"
    elif carry and not carry.can_delay and (window.holds_back or trail or lead != window.extent - 1):
        ahead = 'reads later steps or changes their number (padding="causal" with no stride would not)'
    if carry and lead is not None and not ahead and not is_stepwise:
        apply = functools.partial(call.run_with, **linear, **unpadded)
        y, made = window.on_chunk(apply, call.x, time_axis, carry, call.layer.name, (lead, trail), resize)
    else:
        y = window.on_rows(functools.partial(call.run_with, **linear), call.x, call.annotation, axis)
        made = time_axis.resized(resize)
    if window.padding == "valid" and type(call.layer) not in _EDGES:
        tracker.shortened.append(made)
    return call.result(y, axis, made, ahead and tracker.combines(time_axis, ahead))


def _convolution(call: Called, pooling: str = "") -> tf.Tensor:
    layer, index = call.layer, call.spatial()[1]
    size = (
        layer.pool_size[index] if pooling else (layer.kernel_size[index] - 1) * layer.dilation_rate[index] + 1
    )
    window = Window(size, layer.strides[index], layer.padding, pooling)
    trail = size - 1 - (window.lead or 0) if window.padding == "same" else 0
    return _slide(
        call,
        window,
        window.lead,
        trail,
        window.resize,
        padding="same" if window.padding == "same" else "valid",
    )


def _short_time_transform(call: Called) -> tf.Tensor:
    config = call.layer.get_config()
    window = Window(
        config["frame_length"], config["frame_step"] or config["frame_length"] // 2, call.layer.padding
    )
    trail = window.extent - 1 - (window.lead or 0) if window.padding == "same" else 0
    return _slide(call, window, window.lead, trail, window.resize, padding=window.padding)


def mel_spectrogram(layer: Any, run: Callable[..., Any], x: tf.Tensor) -> tf.Tensor:
    """Call a stand-in so that `top_db` counts from each row's own peak. Keras takes the whole batch's."""
    in_decibels, layer.power_to_db = layer.power_to_db, False
    try:
        y = run(x)
    finally:
        layer.power_to_db = in_decibels
    if not in_decibels:
        return y
    y = tf.math.log(tf.maximum(y, layer.min_power) / max(abs(layer.ref_power), layer.min_power))
    y *= 10 / math.log(10)
    if math.isinf(layer.top_db):
        return y
    return tf.maximum(y, tf.reduce_max(y, tuple(range(1, y.shape.rank)), keepdims=True) - layer.top_db)


def _mel_spectrogram(call: Called) -> tf.Tensor:
    with call.tracker.paused(is_paused=False):
        return mel_spectrogram(call.layer, call.run, call.x)


def _lookup(call: Called) -> tf.Tensor:
    """The padding gets each row's first value, as a lookup may refuse any that it does not know."""
    time_axis, x = call.time_axis, call.x
    if x.shape.rank == 2 and call.layer.output_mode not in ("int", "one_hot"):
        raise UntrackedError
    if (valid := steps.valid(x, call.annotation)) is not None and not call.layer.num_oov_indices:
        x = tf.where(valid, x, x[:, :1])
    return call.result(call.run(x, **call.options), 1, time_axis)


def _text_of_each_step(call: Called) -> tf.Tensor:
    """Each step has a string of its own, such as a word that is cut into characters."""
    time_axis = call.time_axis
    if call.layer.get_config()["ragged"]:
        raise UntrackedError
    return call.result(call.run(call.x, **call.options), 1, time_axis)


def _resized(call: Called) -> tf.Tensor:
    """A layer whose length is a multiple of its input's, plus a constant. Its own shapes tell which."""
    (axis, _, time_axis), layer = call.spatial(), call.layer
    if getattr(layer, "interpolation", "nearest") != "nearest":
        raise UntrackedError
    shape = call.x.shape.as_list()
    one, other = (
        layer.compute_output_shape((*shape[:axis], n, *shape[axis + 1 :]))[axis] for n in (2**20, 2**20 + 1)
    )
    resize = Resize(other - one, one - (other - one) * 2**20, 1)
    is_local = type(layer) in _UPSAMPLING or (resize == SAME and type(layer) not in _TRANSPOSED)
    carry = None if time_axis.is_whole else call.tracker.carry
    if carry and carry.can_delay and not is_local and type(layer) in _EDGES and axis == 1:
        name = "padding" if type(layer) is layers.ZeroPadding1D else "cropping"
        lead, trail = getattr(layer, name)
        if name == "padding":
            return _slide(call, Window(1, 1, "valid"), lead, trail, resize, padding=(0, 0))
        return _slide(call, Window(trail + 1, 1, "valid"), -lead, 0, resize, cropping=(0, trail))
    linear: dict[str, Any] = {"activation": None} if hasattr(layer, "activation") else {}
    apply: Apply = functools.partial(call.run_with, **linear)
    if carry and carry.can_delay and type(layer) in _TRANSPOSED and axis == 1:
        extent = (layer.kernel_size[0] - 1) * layer.dilation_rate[0] + 1
        lead = max(extent - resize.scale - resize.offset, 0) // 2 if layer.padding == "same" else 0
        overlap = Overlap(extent, resize.scale, lead, resize.offset)
        y, made = overlap.on_chunk(apply, call.x, time_axis, carry, layer.name)
        return call.result(y, axis, made)
    y = apply(call.x if is_local else steps.fill_padding(call.x, call.annotation))
    ahead = "" if is_local else call.tracker.combines(time_axis, "adds or drops steps at the ends")
    return call.result(y, axis, time_axis.resized(resize), ahead)


def _batch_normalization(call: Called) -> tf.Tensor:
    x, layer, options = call.x, call.layer, call.options
    if (
        not (options.get("training") and layer.trainable)
        or (layer.axis + 1) % x.shape.rank
        or call.annotation.axes[-1]
    ):
        raise UntrackedError
    if (valid := steps.valid(x, call.annotation)) is not None:
        mask = tf.ones(dimensions(x)[:-1], tf.bool) if options.get("mask") is None else options["mask"]
        options = options | {"mask": tf.cast(mask, tf.bool) & valid[..., 0]}
    call.tracker[y := call.run(x, **options)] = call.annotation
    return y


def _each_step(call: Called) -> tf.Tensor:
    time_axis, x = call.time_axis, call.x
    if time_axis.lengths is None or not call.options.get("training"):
        return call.result(each_step(call.layer, x, **call.options), 1, time_axis)
    places = tf.where(steps.valid_steps(time_axis.lengths, x))
    y = each_step(call.layer, x, **call.options, choose=functools.partial(tf.gather_nd, indices=places))
    y = tf.scatter_nd(tf.cast(places, tf.int32), y, [*dimensions(x)[:2], *dimensions(y)[1:]])
    return call.result(y, 1, time_axis)


def _given_lengths(call: Called) -> Any:
    """The layer is taken at its word, until the check."""
    time_axis = call.time_axis
    result = call.run(call.x, **call.options | {"lengths": time_axis.lengths})
    annotation = Annotation(ahead=call.tracker.combines(time_axis, "takes the lengths of whole sequences"))
    for y in keras.tree.flatten(result):
        axes = (
            Annotation.of_sequence(time_axis, y.shape.rank).axes
            if y.shape[1:2].as_list() == [call.x.shape[1]]
            else ()
        )
        call.tracker.derive(y, replace(annotation, axes=axes), keras.tree.flatten([call.x, call.options]))
    return result


def _kinds(*names: str) -> list[type]:
    return [
        getattr(layers, f"{n}{rank}D") for n in names for rank in (1, 2, 3) if hasattr(layers, f"{n}{rank}D")
    ]


_EDGES = (layers.ZeroPadding1D, layers.Cropping1D)
_UPSAMPLING = _kinds("UpSampling")
_TRANSPOSED = [layers.Conv1DTranspose, layers.Conv2DTranspose, layers.Conv3DTranspose]

# Types are exact, as a subclass may do anything. Recurrent and text layers are in `padded.py`.
RULES: dict[type, Callable[[Called], Any]] = {
    **dict.fromkeys(_kinds("Conv", "SeparableConv", "DepthwiseConv"), _convolution),
    **dict.fromkeys(_kinds("MaxPooling"), functools.partial(_convolution, pooling="max")),
    **dict.fromkeys(_kinds("AveragePooling"), functools.partial(_convolution, pooling="average")),
    **dict.fromkeys([*_UPSAMPLING, *_TRANSPOSED, *_kinds("Cropping", "ZeroPadding")], _resized),
    layers.STFTSpectrogram: _short_time_transform,
    layers.MelSpectrogram: _mel_spectrogram,
    **dict.fromkeys([layers.StringLookup, layers.IntegerLookup], _lookup),
    layers.TextVectorization: _text_of_each_step,
    layers.BatchNormalization: _batch_normalization,
    **dict.fromkeys(WRAPPERS, _each_step),
}


def rule_for(layer: Any, options: dict[str, Any]) -> Callable[[Called], Any] | None:
    lengths = inspect.signature(layer.call).parameters.get("lengths")
    if lengths is not None and lengths.default is None and options.get("lengths") is None:
        return _given_lengths
    return RULES.get(type(layer))
