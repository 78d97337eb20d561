"""Reads the checkpoints of RAFT's authors (princeton-vl/RAFT) and of torchvision."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from keras_gated.raft import pth

StateDict = Mapping[str, np.ndarray]
_LISTED = 8  # names of each kind in an error message


class Assignment(NamedTuple):
    """Tensors of a checkpoint, and the variables that they fill.

    Attributes:
        names: Each tensor's name in the authors' layout and in torchvision's.
        shape: The shape of each tensor.
        variables: The model's variables.
        convert: Takes the tensors and returns a value for each variable.
    """

    names: Sequence[tuple[str, str]]
    shape: tuple[int, ...]
    variables: Sequence[Any]
    convert: Callable[..., Sequence[np.ndarray]] = lambda tensor: [tensor]


def read(path: str | os.PathLike[str]) -> dict[str, np.ndarray]:
    """Return a file's tensors, without DataParallel's prefix. No code in the file is run."""
    suffix = Path(path).suffix.lower()
    if suffix not in _READERS:
        raise ValueError(f"{path} is not a checkpoint. Give a file that ends in one of {list(_READERS)}.")
    if not Path(path).is_file():
        raise FileNotFoundError(f"There is no file {path}. docs/raft.md says where to get a checkpoint.")
    try:
        tensors = _READERS[suffix](path)
        return {name.removeprefix("module."): np.asarray(value, "f") for name, value in tensors.items()}
    except ImportError:
        raise
    except Exception as error:  # each format's errors have their own base
        raise ValueError(
            f"{path} is damaged, or holds something other than named tensors ({type(error).__name__}). "
            "Download it again, or save the model's `state_dict()` alone."
        ) from error


def _read_npz(path: str | os.PathLike[str]) -> StateDict:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _read_safetensors(path: str | os.PathLike[str]) -> StateDict:
    try:
        from safetensors.numpy import load_file
    except ImportError as error:
        raise ImportError('This checkpoint needs safetensors: in a clone, pip install ".[flow]"') from error
    return load_file(path)


_READERS = {".pth": pth.read, ".pt": pth.read, ".npz": _read_npz, ".safetensors": _read_safetensors}


def size_of(tensors: StateDict) -> str:
    """Tell the sizes apart by the second half of the large GRU."""
    return "large" if any(".convgru2." in name or ".convz2." in name for name in tensors) else "small"


def load(model: Any, tensors: StateDict, source: object) -> None:
    """Set every weight of a RAFT, or raise ValueError naming the tensors that are wrong and set none."""
    places = list(assignments(model))
    layouts = [
        {pair[side]: assignment.shape for assignment in places for pair in assignment.names}
        for side in (0, 1)
    ]
    side = max((0, 1), key=lambda side: len(layouts[side].keys() & tensors.keys()))
    shapes = layouts[side]
    if shapes.keys().isdisjoint(tensors):
        raise ValueError(
            f"{source} is not a RAFT checkpoint: its tensors have names such as {list(tensors)[:3]}. For "
            "PyTorch's own recurrent layers, build the model in Keras and fill it with "
            "`kg.load_torch_weights`."
        )

    def is_spare(name: str) -> bool:
        # The authors register a shortcut's normalization under two names.
        return name.endswith(".num_batches_tracked") or name.replace(".norm3.", ".downsample.1.") in shapes

    present = {name: tensors[name] for name in shapes if name in tensors}
    problems = {
        "Missing": [name for name in shapes if name not in tensors],
        "Extra": [name for name in tensors if not is_spare(name)],
        "Misshapen": [
            f"{n} is {t.shape}, not {shapes[n]}" for n, t in present.items() if t.shape != shapes[n]
        ],
        "Not finite": [name for name, tensor in present.items() if not np.isfinite(tensor).all()],
    }
    lines = [
        f"{kind} ({len(names)}): {'; '.join(names[:_LISTED])}{'; ...' if len(names) > _LISTED else ''}"
        for kind, names in problems.items()
        if names
    ]
    if lines:
        layout = ("the authors'", "torchvision's")[side]
        raise ValueError(
            "\n  ".join([f"{source} does not hold RAFT-{model.size} in {layout} layout.", *lines])
        )
    for assignment in places:
        values = assignment.convert(*(tensors[pair[side]] for pair in assignment.names))
        for variable, value in zip(assignment.variables, values, strict=True):
            variable.assign(value)


def assignments(model: Any) -> Iterator[Assignment]:
    """Where each tensor of a checkpoint goes."""
    yield from _encoder(model.feature_encoder, "fnet", "feature_encoder")
    yield from _encoder(model.context_encoder, "cnet", "context_encoder")
    update = model.update_block
    authors, vision = "update_block.encoder", "update_block.motion_encoder"
    for chain, short, long in ((update.correlation_branch, "c", "corr"), (update.flow_branch, "f", "flow")):
        for number, conv in enumerate(chain.convs, 1):
            yield from _conv(conv, f"{authors}.conv{short}{number}", f"{vision}.conv{long}{number}.0")
    yield from _conv(update.merge.convs[0], f"{authors}.conv", f"{vision}.conv.0")
    if model.size == "small":
        yield from _gru(update.gru, "", 1)
    else:
        yield from _gru(update.gru.horizontal, "1", 1)
        yield from _gru(update.gru.vertical, "2", 2)
        yield from _conv(model.mask_head.convs[0], "update_block.mask.0", "mask_predictor.convrelu.0")
        yield from _conv(model.mask_head.convs[1], "update_block.mask.2", "mask_predictor.conv")
    for number, conv in enumerate(update.flow_head.convs, 1):
        yield from _conv(conv, *[f"update_block.flow_head.conv{number}"] * 2)


def _encoder(encoder: Any, authors: str, vision: str) -> Iterator[Assignment]:
    units = [(encoder.stem, "conv1", "norm1", "convnormrelu")]
    for index, block in enumerate(encoder.blocks):
        at = f"layer{index // 2 + 1}.{index % 2}"
        for n, unit in enumerate(block.branch, 1):
            units.append((unit, f"{at}.conv{n}", f"{at}.norm{n}", f"{at}.convnormrelu{n}"))
        if block.shortcut is not None:
            units.append((block.shortcut, f"{at}.downsample.0", f"{at}.downsample.1", f"{at}.downsample"))
    for unit, conv, norm, both in units:
        yield from _conv(unit.conv, f"{authors}.{conv}", f"{vision}.{both}.0")
        if unit.norm == "batch":
            parts = ("weight", "bias", "running_mean", "running_var")
            for part, variable in zip(parts, unit.batch_norm.weights, strict=True):
                names = f"{authors}.{norm}.{part}", f"{vision}.{both}.1.{part}"
                yield Assignment([names], tuple(variable.shape), [variable])
    yield from _conv(encoder.head, f"{authors}.conv2", f"{vision}.conv")


def _conv(conv: Any, authors: str, vision: str) -> Iterator[Assignment]:
    *window, channels, filters = conv.kernel.shape
    names = [(f"{authors}.weight", f"{vision}.weight")]
    yield Assignment(names, (filters, channels, *window), [conv.kernel], lambda k: [k.transpose(2, 3, 1, 0)])
    yield Assignment([(f"{authors}.bias", f"{vision}.bias")], (filters,), [conv.bias])


def _gru(cell: Any, suffix: str, number: int) -> Iterator[Assignment]:
    def names(part: str) -> list[tuple[str, str]]:
        authors, vision = "update_block.gru", f"update_block.recurrent_block.convgru{number}"
        return [(f"{authors}.conv{g}{suffix}.{part}", f"{vision}.conv{g}.{part}") for g in "zrq"]

    def join(z: np.ndarray, r: np.ndarray, q: np.ndarray) -> list[np.ndarray]:
        # RAFT's z weights the candidate and ours the old state, and 1 - sigmoid(a) is sigmoid(-a).
        return [np.concatenate([-z, r, q])]

    def kernels(*gates: np.ndarray) -> list[np.ndarray]:
        return np.split(join(*gates)[0].transpose(2, 3, 1, 0), [cell.units], axis=2)

    *window, channels, _ = cell.kernel.shape
    shape = (cell.units, cell.units + channels, *window)
    yield Assignment(names("weight"), shape, [cell.recurrent_kernel, cell.kernel], kernels)
    yield Assignment(names("bias"), (cell.units,), [cell.bias], join)
