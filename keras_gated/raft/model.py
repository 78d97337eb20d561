"""`RAFT`."""

import os
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from keras_gated.common import arguments
from keras_gated.common.tensors import Tensors, dimensions
from keras_gated.raft import checkpoints, resolution
from keras_gated.raft.correlation import Pyramid, build_pyramid, look_up
from keras_gated.raft.encoders import Encoder
from keras_gated.raft.sizes import SIZES
from keras_gated.raft.update import Chain, UpdateBlock
from serving.flow.sizes import CELL, check_sizes

SIGNALS = ("flow", "correlation", "context")


class Estimate(NamedTuple):
    """What an iteration changes: the GRU's state, and the flow in cells at 1/8 resolution."""

    hidden: tf.Tensor
    flow: tf.Tensor


class Scene(NamedTuple):
    """What every iteration reads: the correlations, and the context's contribution to the gates."""

    pyramid: Pyramid
    context: Tensors


@keras.saving.register_keras_serializable("keras_gated")
class RAFT(keras.Model):
    """Optical flow by recurrent all-pairs field transforms (Teed and Deng 2020).

    Each iteration, at an eighth of the resolution, takes a step of a convolutional GRU:

        h' = GRU([context, motion(flow, correlations around flow)], h)
        flow' = flow + head(h')

    Args:
        size: "small" (990,162 parameters) or "large" (5,257,536).
        iterations: The number of updates in a call that gives none, as in training.
        freeze_batch_norm: Keep the large context encoder's statistics fixed in training.

    Shapes:
        input: Two RGB batches of (batch, height, width, 3), from 0 to 255, with sides of 64 or more.
        output: (batch, height, width, 2), each pixel's (x, y) motion from frame 1 to frame 2.

    Example:
        >>> frame = keras.ops.zeros((1, 64, 72, 3))
        >>> tuple(kg.RAFT("small", iterations=1)((frame, frame)).shape)
        (1, 64, 72, 2)
    """

    def __init__(
        self, size: str = "large", *, iterations: int = 12, freeze_batch_norm: bool = False, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs | {"autocast": False})  # flow needs float32 under any policy
        self.size = arguments.choice("size", size, list(SIZES))
        self.iterations = arguments.count("iterations", iterations)
        self.freeze_batch_norm = arguments.flag("freeze_batch_norm", freeze_batch_norm)
        widths, dtype = SIZES[size], self.dtype_policy
        self.feature_encoder = Encoder(widths, widths.features, "instance", dtype=dtype, name="features")
        self.context_encoder = Encoder(
            widths, widths.hidden + widths.context, widths.context_norm, dtype=dtype, name="context"
        )
        self.update_block = UpdateBlock(widths, dtype=dtype, name="update")
        self.mask_head = None
        if widths.mask_head:
            shapes = (widths.mask_head, 3), (9 * CELL * CELL, 1)
            self.mask_head = Chain(widths.hidden, *shapes, linear=True, dtype=dtype, name="mask_head")
        self.built = True

    @classmethod
    def from_checkpoint(cls, path: str | os.PathLike[str], **kwargs: Any) -> RAFT:
        """Load a .pth, .npz or .safetensors file in the authors' layout or torchvision's.

        The size is read from the file. Batch normalization is frozen, as in the authors' fine-tuning.
        Other arguments go to the constructor.
        """
        tensors = checkpoints.read(path)
        kwargs.setdefault("size", checkpoints.size_of(tensors))
        kwargs.setdefault("freeze_batch_norm", True)
        model = cls(**kwargs)
        checkpoints.load(model, tensors, path)
        return model

    def call(
        self,
        frames: Sequence[tf.Tensor],
        iterations: int | tf.Tensor | None = None,
        initial_flow: tf.Tensor | None = None,
        every_iteration: bool | None = None,
        without: Collection[str] = (),
        training: bool = False,
    ) -> tf.Tensor:
        """Estimate the flow.

        Args:
            frames: The two batches of frames.
            iterations: The number of updates.
            initial_flow: Where to start instead of zero, in cells of 8 pixels, with the shape
                (batch, ceil(height / 8), ceil(width / 8), 2).
            every_iteration: Return (batch, iterations, height, width, 2). The default in training.
            without: Inputs of the GRU to replace by zeros, to see what they contribute: any of
                "flow", "correlation" and "context".
        """
        count = self.iterations if iterations is None else iterations
        count = count if tf.is_tensor(count) else arguments.count("iterations", count)
        without = [without] if isinstance(without, str) else without
        without = [arguments.choice("without", name, SIGNALS) for name in without]
        _check_frames(frames, initial_flow)
        first, second = self.prepare(*frames)
        features = self.feature_encoder(first), self.feature_encoder(second)
        estimate, scene = self.begin(first, *features, initial_flow, training=bool(training))
        if training if every_iteration is None else every_iteration:
            flows = []
            for _ in range(count):
                estimate = self.refine(estimate, scene, without)
                flows.append(self.finish(estimate, frames[0]))
            return tf.stack(flows, 1)
        _, estimate = tf.while_loop(
            lambda done, _: done < count,
            lambda done, old: (done + 1, tf.nest.map_structure(_like, self.refine(old, scene, without), old)),
            (0, estimate),
        )
        return self.finish(estimate, frames[0])

    # The stages of a call, which the ONNX export converts one by one.

    def prepare(self, frame1: tf.Tensor, frame2: tf.Tensor) -> list[tf.Tensor]:
        """Pad the frames and map them to -1..1. Frames of different sizes fail to stack."""
        both = tf.stack([tf.cast(frame1, tf.float32), tf.cast(frame2, tf.float32)])
        return tf.unstack(resolution.pad(both) * (2 / 255) - 1)

    def begin(
        self,
        prepared1: tf.Tensor,
        features1: tf.Tensor,
        features2: tf.Tensor,
        initial_flow: tf.Tensor | None,
        training: bool = False,
    ) -> tuple[Estimate, Scene]:
        """Do all the work that comes before the first iteration."""
        widths = SIZES[self.size]
        encoded = self.context_encoder(prepared1, training=training and not self.freeze_batch_norm)
        hidden, context = tf.split(encoded, [widths.hidden, widths.context], -1)
        flow = tf.zeros([*dimensions(hidden)[:3], 2])
        if initial_flow is not None:
            flow += tf.cast(initial_flow, tf.float32)
        projected = self.update_block.gru.project_constant(tf.nn.relu(context))
        return Estimate(tf.tanh(hidden), flow), Scene(build_pyramid(features1, features2), projected)

    def refine(self, estimate: Estimate, scene: Scene, without: Collection[str] = ()) -> Estimate:
        """Take one iteration."""
        flow = tf.stop_gradient(estimate.flow)
        correlation = look_up(scene.pyramid, flow, SIZES[self.size].radius)
        signals = {"flow": flow, "correlation": correlation, "context": scene.context}
        signals |= {name: tf.nest.map_structure(tf.zeros_like, signals[name]) for name in without}
        hidden, correction = self.update_block(estimate.hidden, **signals)
        return Estimate(hidden, flow + tf.cast(correction, tf.float32))

    def finish(self, estimate: Estimate, frame1: tf.Tensor) -> tf.Tensor:
        """Return the flow in pixels, at the size of `frame1`."""
        if self.mask_head is None:
            return resolution.crop(resolution.upsample_bilinear(estimate.flow), frame1)
        logits = 0.25 * tf.cast(self.mask_head(estimate.hidden), tf.float32)
        return resolution.crop(resolution.upsample_convex(estimate.flow, logits), frame1)

    def compute_output_spec(
        self, frames: Any, iterations: Any = None, *_: Any, every_iteration: bool | None = None, **kwargs: Any
    ) -> keras.KerasTensor:
        batch, height, width, _channels = frames[0].shape
        every = kwargs.get("training") if every_iteration is None else every_iteration
        steps = [iterations or self.iterations] if every else []
        return keras.KerasTensor((batch, *steps, height, width, 2), "float32")

    def get_config(self) -> dict[str, Any]:
        options = {
            "size": self.size,
            "iterations": self.iterations,
            "freeze_batch_norm": self.freeze_batch_norm,
        }
        return options | {
            "name": self.name,
            "trainable": self.trainable,
            "dtype": keras.dtype_policies.serialize(self.dtype_policy),
        }


def _like(new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    return tf.ensure_shape(new, old.shape)


def _check_frames(frames: Any, initial_flow: tf.Tensor | None) -> None:
    """Raise ValueError if the shapes, as far as they are known, cannot be right."""
    shapes = keras.tree.map_structure(lambda frame: tuple(frame.shape), frames)
    if not isinstance(frames, Sequence) or len(frames) != 2 or any(s[3:] != (3,) for s in shapes):
        raise ValueError(
            "RAFT takes a pair `(frame1, frame2)`, each RGB with the shape (batch, height, width, 3). "
            f"Received: {shapes}"
        )
    if None in (*shapes[0][1:], *shapes[1][1:]):
        return
    check_sizes(shapes[0][:3], shapes[1][:3])
    grid = [None, *(-(-side // CELL) for side in shapes[0][1:3]), 2]
    if initial_flow is not None and not initial_flow.shape.is_compatible_with(grid):
        raise ValueError(
            f"`initial_flow` is at 1/{CELL} resolution, so it must have the shape {tuple(grid)}. "
            f"Received: {initial_flow.shape}"
        )
