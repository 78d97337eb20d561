"""Reads the weights in the HDF5 layouts of .h5 files and of Keras 2's .keras files."""

import itertools
import re
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from keras_gated import private
from keras_gated.loading.graphs import Builder, Part


def text(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)


def member(group: h5py.Group, path: str) -> Any:
    """A group or an array. HDF5 lets a file point into others, and those are not followed."""
    for name in path.split("/"):
        link = group.get(name, getlink=True)
        if not isinstance(link, h5py.HardLink):
            raise ValueError(
                f"it lacks {path!r}." if link is None else f"its {path!r} is a link, which is not followed."
            )
        group = group[name]
    if isinstance(group, h5py.Dataset) and (group.external or group.is_virtual):
        raise ValueError(f"its {path!r} is kept in another file, which is not read.")
    return group


def fill_by_name(builder: Builder, model: keras.Model, file: h5py.Group) -> None:
    """An .h5 file lists the arrays of each layer, a nested model as one, with the trainable ones first."""
    for layer, entry in builder.parts[id(model)]:
        if weights := [
            *getattr(layer, "trainable_weights", ()),
            *getattr(layer, "non_trainable_weights", ()),
        ]:
            group = member(file, entry.get("name") or layer.name)
            lists = (
                ["weight_names"]
                if "weight_names" in group.attrs
                else map("weight_names{}".format, itertools.count())
            )
            names = [
                text(name)
                for key in itertools.takewhile(group.attrs.__contains__, lists)
                for name in group.attrs[key]
            ]
            _assign(
                layer,
                weights,
                [member(group, name) for name in names],
                _from_cudnn(builder, Part(layer, entry)),
            )
    _finish(model)


def fill_by_place(builder: Builder, model: keras.Model, file: h5py.Group, archive: zipfile.ZipFile) -> None:
    """A .keras file nests its groups as the layers are nested, and names those in a list by their class."""
    arrays: dict[str, Any] = {}
    file.visit(lambda name: arrays.update({name.replace("\\", "/"): name}))  # Windows joined with backslashes
    assets = {name.replace("\\", "/").removeprefix("assets/"): name for name in archive.namelist()}

    def children(path: str) -> list[str]:
        inside = (name.removeprefix(path) for name in (*arrays, *assets) if name.startswith(path))
        return list(dict.fromkeys(name.partition("/")[0] for name in inside))

    def fill_list(path: str, parts: Sequence[tuple[Any, str]]) -> None:
        stored = children(path)
        for kind in dict.fromkeys(kind for _, kind in parts):
            pattern = "_?".join(kind.lower()) + r"(?:_(\d+))?"
            numbered = {int(match[1] or 0): name for name in stored if (match := re.fullmatch(pattern, name))}
            own = [layer for layer, other in parts if other == kind]
            for layer, number in zip(own, sorted(numbered), strict=False):
                fill(layer, f"{path}{numbered[number]}/")

    def fill(layer: Any, path: str) -> None:
        inner = {id(weight) for own in private.sublayers(layer) for weight in own.weights}
        if weights := [weight for weight in layer.weights if id(weight) not in inner]:
            names = sorted(children(f"{path}vars/"), key=int)
            _assign(layer, weights, [member(file, arrays[f"{path}vars/{name}"]) for name in names], {})
            filled.update(map(id, weights))
        if f"{path}vocabulary.txt" in assets:
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "vocabulary.txt").write_bytes(archive.read(assets[f"{path}vocabulary.txt"]))
                layer.load_assets(folder)
            return
        for name in children(path):
            if id(layer) in builder.parts and name in ("layers", "_layer_checkpoint_dependencies"):
                parts = [part for part in builder.parts[id(layer)] if isinstance(part.layer, keras.Layer)]
                fill_list(f"{path}{name}/", [(own, entry["class_name"]) for own, entry in parts])
            elif isinstance(own := getattr(layer, name, None), keras.Layer):
                fill(own, f"{path}{name}/")
            elif isinstance(own, list) and all(isinstance(each, keras.Layer) for each in own):
                fill_list(f"{path}{name}/", [(each, type(each).__name__) for each in own])

    filled: set[int] = set()
    fill(model, "")
    if missing := [weight.path for weight in model.weights if id(weight) not in filled]:
        raise ValueError(f"it has no values for {missing[0]!r}.")
    _finish(model)


def _assign(layer: Any, weights: Sequence[Any], stored: Sequence[Any], cells: dict[int, Any]) -> None:
    if len(weights) != len(stored):
        raise ValueError(
            f"it has {len(stored)} arrays for layer {layer.name!r}, which has {len(weights)} weights."
        )
    for weight, array in zip(weights, stored, strict=True):
        cell = cells.get(id(weight))
        if array.shape != (
            tuple(weight.shape) if cell is None or weight is not cell.bias else (2 * weight.shape[-1],)
        ):
            raise ValueError(f"it has the shape {array.shape} for {weight.path!r}, which has {weight.shape}.")
        weight.assign(array[()] if cell is None else _in_keras_layout(cell, weight, array[()]))


def _from_cudnn(builder: Builder, part: Part) -> dict[int, Any]:
    """The cell of each weight that was saved by `CuDNNLSTM` or `CuDNNGRU`, by the weight's id."""
    layer, entry = part
    if entry["class_name"].startswith("CuDNN"):
        return dict.fromkeys(map(id, layer.weights), layer.cell)
    inner = builder.parts.get(id(layer), [])
    if entry["class_name"] in ("Bidirectional", "TimeDistributed"):
        inner = [Part(own, entry["config"]["layer"]) for own in private.sublayers(layer)]
    return {key: cell for own in inner for key, cell in _from_cudnn(builder, own).items()}


def _in_keras_layout(cell: Any, weight: Any, values: np.ndarray) -> np.ndarray:
    """cuDNN reads each gate's block as (units, inputs), and has a second bias for the state."""
    if weight is cell.bias:
        return values.reshape(2, -1) if cell.has_recurrent_bias else values.reshape(2, -1).sum(0)
    return np.hstack([gate.reshape(cell.units, -1).T for gate in np.hsplit(values, len(cell.gates))])


def _finish(model: keras.Model) -> None:
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
