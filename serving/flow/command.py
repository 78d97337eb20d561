"""`gated-serving flow`."""

import argparse
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
from tqdm import tqdm

from serving.commands import add_provider, positive
from serving.errors import ServingError
from serving.flow import video
from serving.flow.estimator import FlowEstimator
from serving.flow.formats import FORMATS, format_of, read_flow, write_flow
from serving.flow.frames import Clip
from serving.flow.scores import Scores

EXAMPLE = """gated-serving flow raft.onnx frame1.png frame2.png -o flow.flo --truth true.flo
  gated-serving flow raft.onnx clip.mp4 -o flow.mp4 --max-flow 20 --warm-start"""


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a RAFT exported as .onnx")
    add("inputs", metavar="INPUT", nargs="+", help="two or more images, a folder of frames, or a video")
    add("-o", "--output", help="a .flo, .npy, .png or .jpg file for one pair; a folder or a video for more")
    add(
        "--format",
        choices=list(FORMATS),
        type=lambda name: name.replace("color", "colour"),
        help="what to write (default: by the file's suffix, with colour for .png; flo in a folder)",
    )
    add("--max-flow", type=positive, metavar="PIXELS", help="motion shown in full colour (default: the most)")
    add("--truth", help="score against this .flo, .npy or KITTI .png file, or a folder named like the output")
    add("--iterations", type=positive, metavar="N", help="updates for each pair (default: the model's, 12)")
    add("--warm-start", action="store_true", help="start each pair from the flow of the one before")
    add("--threads", type=positive, metavar="N", help="cores to use (default: all)")
    add_provider(add)
    add("-q", "--quiet", action="store_true", help="print no progress bar or summary")


def run(arguments: argparse.Namespace) -> None:
    if not arguments.output and not arguments.truth:
        raise ServingError("Give -o to write the flow, --truth to score it, or both.")
    # OpenCV and its FFmpeg would print their own lines about a damaged file, before ours.
    os.environ.setdefault("OPENCV_LOG_LEVEL", "OFF")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    estimator = FlowEstimator(arguments.model, threads=arguments.threads, providers=arguments.providers)
    clip = Clip.open(arguments.inputs)
    truths = _truths(Path(arguments.truth), clip) if arguments.truth else {}
    target = _Target(arguments.output, arguments.format, clip, truths) if arguments.output else None
    writing = target.writing(clip.rate, arguments.max_flow) if target else nullcontext(lambda *_: None)
    flows = estimator.track(clip, arguments.iterations, arguments.warm_start)
    scores, done = Scores(), 0
    progress = tqdm(total=max(clip.count - 1, 0), unit="pair", disable=arguments.quiet or None)
    with progress, writing as write:
        try:
            for flow in flows:
                name = clip.name(done)
                write(name, flow)
                if name in truths:
                    scores.add(flow, read_flow(truths[name]))
                done += 1
                progress.update()
        except ServingError as error:
            raise ServingError(f"In the pair that starts at frame {clip.name(done)}: {error}") from error
        if not done:
            raise ServingError(f"{clip.files[0]} has fewer than two frames that can be decoded.")
    if done + 1 < clip.count:
        print(f"The video claims {clip.count:,} frames, but only {done + 1:,} decode.", file=sys.stderr)
    if target and not arguments.quiet:
        print(f"Wrote the flow of {_pairs(done)} to {arguments.output}.", file=sys.stderr)
    if scores.errors:
        print(
            f"End-point error {scores.end_point_error:.4f} px, outliers {scores.outlier_rate:.2%}, "
            f"over {len(scores.errors):,} of {_pairs(done)}"
        )


def _pairs(count: int) -> str:
    return "1 pair" if count == 1 else f"{count:,} pairs"


def _truths(path: Path, clip: Clip) -> dict[str, Path]:
    """The file of true flow for each pair that has one, by the pair's name."""
    if not path.is_dir():
        if not clip.is_pair:
            raise ServingError(f"For several pairs, --truth must be a folder, and {path} is not one.")
        read_flow(path)  # fails now, and not after the work
        return {clip.name(0): path}
    frames = {file.resolve() for file in clip.files}
    truths = {
        file.stem: file
        for suffix in (".png", ".npy", ".flo")
        for file in path.iterdir()
        if file.suffix.lower() == suffix and file.resolve() not in frames
    }
    if not any(clip.name(index) in truths for index in range(max(1, clip.count - 1))):
        raise ServingError(f"No file in {path} is named for a pair's first frame, like {clip.name(0)}.flo.")
    return truths


class _Target:
    """Where each pair's result goes. Refuses a place where it could replace a frame or the truth."""

    def __init__(self, output: str, format: str | None, clip: Clip, truths: dict[str, Path]) -> None:
        self._output = path = Path(output)
        self._is_folder = path.is_dir() or output.endswith(("/", os.sep)) or not path.suffix
        self._is_video = not self._is_folder and path.suffix.lower() in video.CODECS
        if self._is_video and format not in (None, "colour"):
            raise ServingError(f"A video holds colour pictures. For {format}, -o must be a folder.")
        if not (self._is_folder or self._is_video or clip.is_pair):
            raise ServingError(f"For several pairs, -o must be a folder or a video, like {path.stem}.mp4.")
        self._format = (format or "flo") if self._is_folder or self._is_video else format_of(path, format)
        written, suffix = path.resolve(), FORMATS[self._format][0]
        for file in map(Path.resolve, (*clip.files, *truths.values())):
            if file == written or (file.parent == written and file.suffix.lower() == suffix):
                raise ServingError(f"Writing to {path} could replace the input {file}. Choose another place.")

    @contextmanager
    def writing(self, rate: float, max_flow: float | None) -> Iterator[Callable[[str, np.ndarray], None]]:
        """Yield a function of a pair's name and its flow."""
        if self._is_video:
            with video.writing(self._output, rate, max_flow) as add:
                yield lambda _, flow: add(flow)
        else:
            yield lambda name, flow: write_flow(self._path(name), flow, self._format, max_flow)

    def _path(self, name: str) -> Path:
        return self._output / (name + FORMATS[self._format][0]) if self._is_folder else self._output
