"""`keras.ops.stft` and `istft` on padded rows and on the chunks of a stream.

Their TensorFlow operations compute too much with shapes to be followed one by one, and they are no layers.
So while a model is followed, calls of the two functions come here.
"""

import contextlib
import functools
import math
from typing import Any

import numpy as np
import tensorflow as tf

from keras_gated.analysis import delays, steps
from keras_gated.analysis.annotations import Annotation, TimeAxis, UntrackedError, is_timed, only_time_axis
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.overlaps import Overlap
from keras_gated.analysis.tracker import AxisTracker
from keras_gated.common.tensors import dimensions
from keras_gated.compat.patch import Function
from keras_gated.compat.transforms import redirecting_transforms
from serving.signature import Resize, resized


def tracked_by(tracker: AxisTracker) -> contextlib.AbstractContextManager[None]:
    return redirecting_transforms(*(functools.partial(_transform, tracker, rule) for rule in (_stft, _istft)))


def _transform(
    tracker: AxisTracker, rule: Function, usual: Function, x: Any, *args: Any, **kwargs: Any
) -> Any:
    parts = tf.nest.flatten(x)
    if not tracker.is_on or not all(tracker[part].axes for part in parts):
        return usual(x, *args, **kwargs)
    if not tracker[parts[0]].axes[1] and parts[0].shape[1]:  # channels come before time
        channels = zip(*(tf.unstack(part, axis=1) for part in parts), strict=True)
        nested = [tf.nest.pack_sequence_as(x, channel) for channel in channels]
        results = [_transform(tracker, rule, usual, channel, *args, **kwargs) for channel in nested]
        return tf.nest.map_structure(lambda *each: tf.stack(each, 1), *results)
    with contextlib.suppress(UntrackedError), tracker.paused():
        return rule(tracker, x, *args, **kwargs)
    return usual(x, *args, **kwargs)


def _stft(
    tracker: AxisTracker,
    x: tf.Tensor,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> tuple[tf.Tensor, ...]:
    time_axis, size, stride = _time_axis_of(tracker, x, 2), fft_length, sequence_stride
    reach = size // 2 if center else 0  # the samples that are reflected at each end
    resize, carry = Resize(1, 2 * reach + stride - size, stride), _carry_of(tracker, time_axis)
    if carry:
        signal, count, frames = _chunk_of_signal(x, time_axis, carry, size, resize, reach)
    else:
        frames, count = time_axis.resized(resize), resize.apply(dimensions(x)[1], tf.maximum)
        places = tf.range(-reach, (tf.maximum(count, 1) - 1) * stride + size - reach)[None]
        signal = steps.take_steps(x, _reflected(places, steps.lengths_of(time_axis, x)))
    windowed = _frames(signal, count, size, stride) * _window(window, sequence_length, size, x.dtype)
    spectrum = tf.signal.rfft(windowed, [size])
    tracker.shortened += [frames, time_axis.resized(Resize(1, -reach, 1))]
    ahead = "" if carry else tracker.combines(time_axis, "cuts the signal into frames")
    results = tf.math.real(spectrum), tf.math.imag(spectrum)
    for y in results:
        tracker.derive(y, Annotation.of_sequence(frames, 3, ahead=ahead), [x])
    return results


def _chunk_of_signal(
    x: tf.Tensor, time_axis: TimeAxis, carry: Carry, size: int, resize: Resize, reach: int
) -> tuple[tf.Tensor, tf.Tensor, TimeAxis]:
    """The samples of the frames that a chunk completes, the most frames in any row, and their time axis."""
    stride, inner = resize.divisor, resize._replace(offset=resize.offset - reach)
    joined = delays.with_past(carry, "stft", x, time_axis, size)
    position = carry.open("stft_position", tf.zeros(dimensions(x)[:1], tf.int32))
    before, after = position.value, position.value + steps.lengths_of(time_axis, x)
    # Only near the start does the position matter beyond its place in a stride, so it never overflows.
    position.value = after - tf.maximum(after - 2 * size, 0) // stride * stride
    # The first frame waits for the last sample that its reflection shows.
    first = tf.where(before > reach, inner.apply(before, tf.maximum), 0)
    counts = tf.where(after > reach, inner.apply(after + reach * carry.flush(), tf.maximum), 0) - first
    most = tf.maximum(tf.reduce_max(counts), 1)
    places = (first * stride)[:, None] + tf.range(-reach, most * stride + (size - stride - reach))
    places = (_reflected(places, after) if reach else places) + (size - before)[:, None]

    def ready(count: Any) -> Any:
        return np.where(time_axis.ready(count) > reach, inner.apply(time_axis.ready(count)), 0)

    return (
        steps.take_steps(joined, places),
        most,
        TimeAxis(counts, is_whole=False, parent=time_axis, resize=resize, ready=ready),
    )


def _reflected(places: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    last = lengths[:, None] - 1
    return last - tf.abs(last - tf.abs(places))


def _frames(signal: tf.Tensor, count: Any, size: int, stride: int) -> tf.Tensor:
    """(batch, count, size), from a signal that ends with a frame. Whole blocks of samples are copied."""
    rows, block = dimensions(signal)[0], math.gcd(size, stride)
    places = tf.range(0, count * (stride // block), stride // block)[:, None] + np.arange(size // block)
    frames = tf.gather(tf.reshape(signal, [rows, -1, block]), places, axis=1)
    return tf.reshape(frames, [rows, count, size])


def _istft(
    tracker: AxisTracker,
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: Any = None,
    window: Any = "hann",
    center: bool = True,
) -> tf.Tensor:
    real, imaginary = tracker.aligned(x)
    time_axis, size, stride = _time_axis_of(tracker, real, 3), fft_length, sequence_stride
    lead = size // 2 if center else 0
    overlap = Overlap(size, stride, lead, size - stride - lead * (2 if length is None else 1))
    target = None if length is None else _cut_to(tracker, length, time_axis, overlap)
    time_axis.merge(_time_axis_of(tracker, imaginary, 3))
    frames = tf.signal.irfft(tf.complex(real, imaginary), [size])
    if window is not None:
        forward = _window(window, sequence_length, size, real.dtype)
        frames *= tf.signal.inverse_stft_window_fn(stride, lambda *_, **__: forward)(size, real.dtype)
    frames = tf.ensure_shape(frames, [None, None, size])

    def apply(frames: tf.Tensor) -> tf.Tensor:
        return _overlap_added(frames, stride)[:, lead:]

    if carry := _carry_of(tracker, time_axis):
        cut_to = (target, length if target.lengths is None else target.lengths) if target else None
        y, samples = overlap.on_chunk(apply, frames, time_axis, carry, "istft", cut_to)
    else:
        y = apply(steps.fill_padding(frames, tracker[real]))
        y = y[:, : length if target else overlap.resize.apply(dimensions(frames)[1], tf.maximum)]
        samples = target or time_axis.resized(overlap.resize)
    ahead = "" if carry else tracker.combines(time_axis, "overlaps frames")
    tracker.derive(y, Annotation.of_sequence(samples, 2, ahead=ahead), [real, imaginary])
    return y


def _cut_to(tracker: AxisTracker, length: Any, frames: TimeAxis, overlap: Overlap) -> TimeAxis | None:
    """The time axis whose size an `istft` is given as its `length`. None if that never cuts anything off."""
    sizes = tracker[length].sizes
    target = only_time_axis(sizes.item()) if sizes is not None and is_timed(sizes.item()) else None
    if target is None or target.source is not frames.source or target.is_delayed:
        raise UntrackedError
    counts = np.arange(delays.COMPARED_STEPS)
    counts = counts[resized(counts, frames.resizes) > 0]
    spare = resized(counts, (*frames.resizes, overlap.resize)) - resized(counts, target.resizes)
    if spare.min(initial=0) < 0 < spare.max():
        raise UntrackedError
    return target if spare.max(initial=0) > 0 else None


def _overlap_added(frames: tf.Tensor, stride: int) -> tf.Tensor:
    """(batch, samples), with zeros up to a whole stride. Each stride sums a part of several frames."""
    rows, count, size = dimensions(frames)
    parts = -(-size // stride)
    padded = tf.pad(frames, [[0, 0], [parts - 1, parts - 1], [0, parts * stride - size]])
    offsets = (parts - 1) * (parts - np.arange(parts))
    places = tf.range(0, (count + (parts - 1)) * parts, parts)[:, None] + offsets
    sums = tf.reduce_sum(tf.gather(tf.reshape(padded, [rows, -1, stride]), places, axis=1), 2)
    return tf.reshape(sums, [rows, -1])


def _window(window: Any, length: int, size: int, dtype: tf.DType) -> tf.Tensor:
    """Keras's argument as `size` weights."""
    if window is None:
        return tf.ones(size, dtype)
    named = {"hann": tf.signal.hann_window, "hamming": tf.signal.hamming_window}
    if size < length or (window not in named if isinstance(window, str) else len(window) != length):
        raise UntrackedError  # Keras has the message
    values = (
        named[window](length, periodic=True, dtype=dtype)
        if isinstance(window, str)
        else tf.cast(window, dtype)
    )
    return tf.pad(values, [[(size - length) // 2, (size - length + 1) // 2]])


def _time_axis_of(tracker: AxisTracker, x: tf.Tensor, rank: int) -> TimeAxis:
    if (time_axis := tracker[x].time_axis) is None or x.shape.rank != rank or None in x.shape[2:]:
        raise UntrackedError
    return time_axis


def _carry_of(tracker: AxisTracker, time_axis: TimeAxis) -> Carry | None:
    carry = tracker.carry
    return carry if carry and carry.can_delay and not time_axis.is_whole else None
