"""Optical flow from a served RAFT: for pairs of frames, or in a stream for each next frame of a video."""

import math
from functools import partial
from typing import Any, cast

import numpy as np

from serving.flow import pairs
from serving.flow.frames import to_rgb
from serving.flow.pairs import LastFrame
from serving.flow.sizes import check_sizes
from serving.runtime.tasks import Predict
from serving.server import costs
from serving.server.batcher import Batcher
from serving.server.limits import MAX_ITERATIONS, Limits, Refusal, require_within
from serving.server.live import LiveStream
from serving.server.protocol import Request
from serving.server.served import Served
from serving.signature import Raft


async def answer(
    batcher: Batcher, limits: Limits, model: Served, request: Request, stream: LiveStream | None
) -> tuple[dict[str, np.ndarray], LastFrame | None]:
    """The answer's tensors, and what a stream carries on."""
    given, parameters = request.tensors, request.parameters
    iterations = parameters.iterations or cast(Raft, model.signature.raft).iterations
    frames = _checked(request, limits, iterations, is_stream=stream is not None)
    last = stream.last_frame if stream else None

    def work(_: list[Any], is_wide: bool) -> tuple[dict[str, np.ndarray], LastFrame | None]:
        session = model.model.wide if is_wide else model.model.narrow
        estimate, carried, flows = partial(pairs.estimate, session), last, []
        for row, pixels in enumerate(map(to_rgb, frames)):
            if not stream:
                start = given["initial_flow"][row] if "initial_flow" in given else None
                flows.append(estimate(LastFrame(to_rgb(given["frame1"][row])), pixels, iterations, start)[0])
            elif carried is None:
                carried = LastFrame(pixels.copy())  # or it would keep the whole body
            else:
                start = carried.warm_start() if parameters.warm_start else None
                flow, carried = estimate(carried, pixels.copy(), iterations, start)
                flows.append(flow)
        return {"flow": np.array(flows, np.float32).reshape(-1, *frames.shape[1:3], 2)}, carried

    return await batcher.submit(
        work, object(), None, math.prod(frames.shape[:3]) * iterations * costs.COMPUTED_VALUE
    )


def _checked(request: Request, limits: Limits, iterations: int, is_stream: bool) -> np.ndarray:
    """The frames that the flows lead to."""
    given, names = request.tensors, ["frame"] if is_stream else ["frame1", "frame2"]
    if given.keys() - (set() if is_stream else {"initial_flow"}) != set(names):
        raise Refusal(
            "RAFT takes 'frame1' and 'frame2' and optionally 'initial_flow', or with a sequence_id only the "
            f"next 'frame'. The request has {list(given)!r:.200}."
        )
    if type(request.task) is not Predict or (request.parameters.warm_start and not is_stream):
        raise Refusal("RAFT has no `task`, and `warm_start` only in a stream. Leave that parameter out.")
    if request.outputs.keys() - {"flow"} or any(asked.classification for asked in request.outputs.values()):
        raise Refusal("The only output is 'flow', and it has no classification.")
    frames = given[names[-1]]
    for name, block in given.items():
        if block.ndim != 4 or len(block) != len(frames) or block.dtype.kind not in "uif":
            raise Refusal(
                f"Input {name!r} is {block.dtype} {list(block.shape)}. Give numbers in the shape (batch, "
                "height, width, channels), with one batch size for all inputs."
            )
    check_sizes(given[names[0]].shape[:3], frames.shape[:3])
    require_within(iterations, MAX_ITERATIONS, "iterations")
    require_within(iterations * len(frames), limits.max_steps, "steps")
    values = math.prod(frames.shape[:3]) * (3 * len(names) + 2)
    require_within(values, limits.max_body, "values in its frames and flow")
    return frames
