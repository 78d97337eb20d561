"""The two published sizes of RAFT, as data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Size:
    """Numbers of channels, and the few places where the sizes differ in kind.

    Attributes:
        stages: The widths of an encoder's three stages. The stem has the first.
        bottleneck: Whether an encoder's blocks are bottlenecks or plain residual blocks.
        features: The length of the vectors that are correlated.
        context_norm: The context encoder's normalization.
        hidden: The GRU's state.
        context: The part of the GRU's input that is the same at every iteration.
        radius: How many cells the lookup reaches to each side.
        correlation_branch, flow_branch: The motion encoder's convolutions.
        motion: The motion encoder's output, with the two channels of raw flow.
        separable: Whether the GRU takes a 1 x 5 and a 5 x 1 step, or one of 3 x 3.
        head: The flow head's inner width.
        mask_head: The inner width of the head for convex upsampling. None means bilinear upsampling.
    """

    stages: tuple[int, int, int]
    bottleneck: bool
    features: int
    context_norm: str | None
    hidden: int
    context: int
    radius: int
    correlation_branch: tuple[int, ...]
    flow_branch: tuple[int, int]
    motion: int
    separable: bool
    head: int
    mask_head: int | None


SIZES = {
    "small": Size(
        stages=(32, 64, 96),
        bottleneck=True,
        features=128,
        context_norm=None,
        hidden=96,
        context=64,
        radius=3,
        correlation_branch=(96,),
        flow_branch=(64, 32),
        motion=82,
        separable=False,
        head=128,
        mask_head=None,
    ),
    "large": Size(
        stages=(64, 96, 128),
        bottleneck=False,
        features=256,
        context_norm="batch",
        hidden=128,
        context=128,
        radius=4,
        correlation_branch=(256, 192),
        flow_branch=(128, 64),
        motion=128,
        separable=True,
        head=256,
        mask_head=256,
    ),
}
