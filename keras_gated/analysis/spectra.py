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
from keras_gated.analysis.carry import Carry
from keras_gated.analysis.follower import Follower
from keras_gated.analysis.labels import Clock, Label, UnfollowedError, is_timed, only_clock
from keras_gated.analysis.overlaps import Overlap
from keras_gated.common.tensors import dimensions
from keras_gated.compat.patch import Function
from keras_gated.compat.transforms import redirecting_transforms
from serving.signature import Resize, resized


def followed_by(follower: Follower) -> contextlib.AbstractContextManager[None]:
    return redirecting_transforms(
        *(functools.partial(_transform, follower, rule) for rule in (_stft, _istft))
    )


def _transform(follower: Follower, rule: Function, usual: Function, x: Any, *args: Any, **kwargs: Any) -> Any:
    parts = tf.nest.flatten(x)
    if not follower.is_on or not all(follower[part].axes for part in parts):
        return usual(x, *args, **kwargs)
    if not follower[parts[0]].axes[1] and parts[0].shape[1]:  # channels come before time
        channels = zip(*(tf.unstack(part, axis=1) for part in parts), strict=True)
        nested = [tf.nest.pack_sequence_as(x, channel) for channel in channels]
        results = [_transform(follower, rule, usual, channel, *args, **kwargs) for channel in nested]
        return tf.nest.map_structure(lambda *each: tf.stack(each, 1), *results)
    with contextlib.suppress(UnfollowedError), follower.paused():
        return rule(follower, x, *args, **kwargs)
    return usual(x, *args, **kwargs)


def _stft(
    follower: Follower,
    x: tf.Tensor,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> tuple[tf.Tensor, ...]:
    clock, size, stride = _clock_of(follower, x, 2), fft_length, sequence_stride
    reach = size // 2 if center else 0  # the samples that are reflected at each end
    resize, carry = Resize(1, 2 * reach + stride - size, stride), _carry_of(follower, clock)
    if carry:
        signal, count, frames = _chunk_of_signal(x, clock, carry, size, resize, reach)
    else:
        frames, count = clock.resized(resize), resize.apply(dimensions(x)[1], tf.maximum)
        places = tf.range(-reach, (tf.maximum(count, 1) - 1) * stride + size - reach)[None]
        signal = steps.take_steps(x, _reflected(places, steps.lengths_of(clock, x)))
    windowed = _frames(signal, count, size, stride) * _window(window, sequence_length, size, x.dtype)
    spectrum = tf.signal.rfft(windowed, [size])
    follower.shortened += [frames, clock.resized(Resize(1, -reach, 1))]
    ahead = "" if carry else follower.combines(clock, "cuts the signal into frames")
    results = tf.math.real(spectrum), tf.math.imag(spectrum)
    for y in results:
        follower.derive(y, Label.of_sequence(frames, 3, ahead=ahead), [x])
    return results


def _chunk_of_signal(
    x: tf.Tensor, clock: Clock, carry: Carry, size: int, resize: Resize, reach: int
) -> tuple[tf.Tensor, tf.Tensor, Clock]:
    """The samples of the frames that a chunk completes, the most frames in any row, and their time axis."""
    stride, inner = resize.divisor, resize._replace(offset=resize.offset - reach)
    joined = delays.with_past(carry, "stft", x, clock, size)
    position = carry.open("stft_position", tf.zeros(dimensions(x)[:1], tf.int32))
    before, after = position.value, position.value + steps.lengths_of(clock, x)
    # Only near the start does the position matter beyond its place in a stride, so it never overflows.
    position.value = after - tf.maximum(after - 2 * size, 0) // stride * stride
    # The first frame waits for the last sample that its reflection shows.
    first = tf.where(before > reach, inner.apply(before, tf.maximum), 0)
    counts = tf.where(after > reach, inner.apply(after + reach * carry.flush(), tf.maximum), 0) - first
    most = tf.maximum(tf.reduce_max(counts), 1)
    places = (first * stride)[:, None] + tf.range(-reach, most * stride + (size - stride - reach))
    places = (_reflected(places, after) if reach else places) + (size - before)[:, None]

    def ready(count: Any) -> Any:
        return np.where(clock.ready(count) > reach, inner.apply(clock.ready(count)), 0)

    return steps.take_steps(joined, places), most, Clock(counts, False, clock, resize, ready)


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
    follower: Follower,
    x: Any,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    length: Any = None,
    window: Any = "hann",
    center: bool = True,
) -> tf.Tensor:
    real, imaginary = follower.aligned(x)
    clock, size, stride = _clock_of(follower, real, 3), fft_length, sequence_stride
    lead = size // 2 if center else 0
    overlap = Overlap(size, stride, lead, size - stride - lead * (2 if length is None else 1))
    target = None if length is None else _cut_to(follower, length, clock, overlap)
    clock.merge(_clock_of(follower, imaginary, 3))
    frames = tf.signal.irfft(tf.complex(real, imaginary), [size])
    if window is not None:
        forward = _window(window, sequence_length, size, real.dtype)
        frames *= tf.signal.inverse_stft_window_fn(stride, lambda *_, **__: forward)(size, real.dtype)
    frames = tf.ensure_shape(frames, [None, None, size])

    def apply(frames: tf.Tensor) -> tf.Tensor:
        return _overlap_added(frames, stride)[:, lead:]

    if carry := _carry_of(follower, clock):
        cut_to = (target, length if target.lengths is None else target.lengths) if target else None
        y, samples = overlap.on_chunk(apply, frames, clock, carry, "istft", cut_to)
    else:
        y = apply(steps.blanked(frames, follower[real]))
        y = y[:, : length if target else overlap.resize.apply(dimensions(frames)[1], tf.maximum)]
        samples = target or clock.resized(overlap.resize)
    ahead = "" if carry else follower.combines(clock, "overlaps frames")
    follower.derive(y, Label.of_sequence(samples, 2, ahead=ahead), [real, imaginary])
    return y


def _cut_to(follower: Follower, length: Any, frames: Clock, overlap: Overlap) -> Clock | None:
    """The time axis whose size an `istft` is given as its `length`. None if that never cuts anything off."""
    sizes = follower[length].sizes
    target = only_clock(sizes.item()) if sizes is not None and is_timed(sizes.item()) else None
    if target is None or target.source is not frames.source or target.is_delayed:
        raise UnfollowedError
    counts = np.arange(delays.COMPARED_STEPS)
    counts = counts[resized(counts, frames.resizes) > 0]
    spare = resized(counts, (*frames.resizes, overlap.resize)) - resized(counts, target.resizes)
    if spare.min(initial=0) < 0 < spare.max():
        raise UnfollowedError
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
        raise UnfollowedError  # Keras has the message
    values = named[window](length, True, dtype) if isinstance(window, str) else tf.cast(window, dtype)
    return tf.pad(values, [[(size - length) // 2, (size - length + 1) // 2]])


def _clock_of(follower: Follower, x: tf.Tensor, rank: int) -> Clock:
    if (clock := follower[x].clock) is None or x.shape.rank != rank or None in x.shape[2:]:
        raise UnfollowedError
    return clock


def _carry_of(follower: Follower, clock: Clock) -> Carry | None:
    carry = follower.carry
    return carry if carry and carry.can_delay and not clock.is_whole else None
