"""Reads the weights in the HDF5 layouts of .h5, .weights.h5 and .keras files."""

import collections
import itertools
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import keras
import numpy as np

from keras_gated.compat import private
from keras_gated.loading.graphs import Builder, Part

_LAYER_LISTS = ("layers", "_layer_checkpoint_dependencies")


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


def fill(builder: Builder, path: Path, assets: Path | None = None) -> None:
    """Give a model the weights in an HDF5 file of any layout. `assets` is the folder of its vocabularies."""
    with h5py.File(path, "r") as file:
        root = member(file, "model_weights") if "model_weights" in file else file
        if _listed(root, "layer_names"):
            return _fill_by_name(builder, root)
        if builder.release.is_before(3, 0):
            return _fill_keras_2(builder, file, assets)
        key = next((key for key in _LAYER_LISTS if key in file), _LAYER_LISTS[0])
    private.load_layers(list(_places(builder, builder.model, "", key)), path, assets)


def _listed(group: h5py.Group, key: str) -> list[str]:
    """An attribute that lists names. A long one is stored in numbered parts."""
    keys = [key] if key in group.attrs else (f"{key}{number}" for number in itertools.count())
    return [
        text(name) for key in itertools.takewhile(group.attrs.__contains__, keys) for name in group.attrs[key]
    ]


def _fill_by_name(builder: Builder, file: h5py.Group) -> None:
    """An .h5 file lists the arrays of each layer, a nested model as one, with the trainable ones first."""

    def weights_of(part: Part) -> list[keras.Variable]:
        leaves = list(builder.leaves(part.layer))
        trainable = [weight for layer in leaves for weight in layer.trainable_weights]
        others = [weight for layer in leaves for weight in layer.non_trainable_weights]
        return list({id(weight): weight for weight in trainable + others}.values())

    all_parts = builder.parts[id(builder.model)]
    parts = list(filter(weights_of, all_parts))
    names = [name for name in _listed(file, "layer_names") if _listed(member(file, name), "weight_names")]
    if {part.name for part in parts} <= set(names) and len(names) != len(parts):
        names = [part.name for part in parts]
    elif len(names) != len(parts):  # where the numbers are equal, Keras goes by the order
        raise ValueError(
            f"its weights are for the layers {names}, and its architecture has {[p.name for p in parts]}."
        )
    for part, name in zip(parts, names, strict=True):
        group = member(file, name)
        arrays = [member(group, array) for array in _listed(group, "weight_names")]
        assign(part.layer, weights_of(part), arrays, _from_cudnn(builder, part))
    finish(builder.model, {id(weight) for part in parts for weight in weights_of(part)})


def _places(builder: Builder, layer: Any, path: str, key: str) -> Iterator[tuple[keras.Layer, str]]:
    """Keras 3 nests its groups as the layers are nested, and names those in a model by their class."""
    if isinstance(layer, keras.layers.TimeDistributed) and id(layer.layer) in builder.parts:
        layer, path = layer.layer, f"{path}layer/"
    if id(layer) not in builder.parts:
        yield layer, path.removesuffix("/")
        return
    counts = collections.Counter[str]()
    for inner, entry in builder.parts[id(layer)]:
        if "trainable" in entry["config"] or "layers" in entry["config"]:  # it is not an operation
            name = private.to_snake_case(entry["class_name"].rpartition(">")[2])
            group = f"{name}_{counts[name]}" if counts[name] else name
            counts[name] += 1
            if inner is not None:
                yield from _places(builder, inner, f"{path}{key}/{group}/", key)


def _fill_keras_2(builder: Builder, file: h5py.Group, folder: Path | None) -> None:
    """Keras 2.13 to 2.15 nest their groups as Keras 3 does, but number them in several ways."""
    arrays: dict[str, Any] = {}
    file.visit(lambda name: arrays.update({name.replace("\\", "/"): name}))  # Windows joined with backslashes
    assets = (
        {str(path.relative_to(folder)).replace("\\", "/"): path for path in folder.rglob("*")}
        if folder
        else {}
    )

    def children(path: str) -> list[str]:
        inside = (name.removeprefix(path) for name in (*arrays, *assets) if name.startswith(path))
        return list(dict.fromkeys(name.partition("/")[0] for name in inside))

    def fill_list(path: str, parts: Sequence[tuple[Any, str]]) -> None:
        stored = children(path)
        for kind in dict.fromkeys(kind for _, kind in parts):
            pattern = "_?".join(kind.rpartition(">")[2].lower()) + r"(?:_(\d+))?"
            numbered = {int(match[1] or 0): name for name in stored if (match := re.fullmatch(pattern, name))}
            same = [layer for layer, other in parts if other == kind]
            # A layer that was saved with another model has no group here.
            same = [layer for layer in same if len(same) == len(numbered) or id(layer) not in visited]
            for layer, number in zip(same, sorted(numbered), strict=False):
                if isinstance(layer, keras.Layer):
                    fill_layer(layer, f"{path}{numbered[number]}/")

    def fill_layer(layer: Any, path: str) -> None:
        if id(layer) in visited:
            return
        visited.add(id(layer))
        if weights := direct_weights(layer):
            names = sorted(children(f"{path}vars/"), key=int)
            assign(layer, weights, [member(file, arrays[f"{path}vars/{name}"]) for name in names])
            filled.update(map(id, weights))
        if vocabulary := assets.get(f"{path}vocabulary.txt"):
            if vocabulary.name != "vocabulary.txt":  # its path has backslashes
                (plain := vocabulary.with_suffix("")).mkdir()
                vocabulary = vocabulary.rename(plain / "vocabulary.txt")
            return layer.load_assets(str(vocabulary.parent))
        for name in children(path):
            if id(layer) in builder.parts and name in _LAYER_LISTS:
                fill_list(
                    f"{path}{name}/", [(x, entry["class_name"]) for x, entry in builder.parts[id(layer)]]
                )
            elif isinstance(inner := getattr(layer, name, None), keras.Layer):
                fill_layer(inner, f"{path}{name}/")
            elif isinstance(inner, list) and all(isinstance(each, keras.Layer) for each in inner):
                fill_list(f"{path}{name}/", [(each, type(each).__name__) for each in inner])

    filled, visited = set[int](), set[int]()
    fill_layer(builder.model, "")
    finish(builder.model, filled)


def direct_weights(layer: keras.Layer) -> list[keras.Variable]:
    """A layer's weights, without those of the layers inside it."""
    inner = {id(weight) for sublayer in private.sublayers(layer) for weight in sublayer.weights}
    return [weight for weight in layer.weights if id(weight) not in inner]


def assign(
    layer: Any, weights: Sequence[Any], stored: Sequence[Any], cells: dict[int, Any] | None = None
) -> None:
    """Check and set a layer's weights. `cells` is what `_from_cudnn` gives."""
    if len(weights) != len(stored):
        raise ValueError(
            f"it has {len(stored)} arrays for layer {layer.name!r}, which has {len(weights)} weights."
        )
    for weight, array in zip(weights, stored, strict=True):
        cell = cells.get(id(weight)) if cells else None
        if array.shape != (
            tuple(weight.shape) if cell is None or weight is not cell.bias else (2 * weight.shape[-1],)
        ):
            raise ValueError(f"it has the shape {array.shape} for {weight.path!r}, which has {weight.shape}.")
        weight.assign(array[()] if cell is None else _in_keras_layout(cell, weight, array[()]))


def _from_cudnn(builder: Builder, part: Part) -> dict[int, Any]:
    """The cell of each weight that was saved by `CuDNNLSTM` or `CuDNNGRU`, by the weight's id."""
    layer, entry = part
    if layer is None:
        return {}
    if entry["class_name"].startswith("CuDNN"):
        return dict.fromkeys(map(id, layer.weights), layer.cell)
    inner = builder.parts.get(id(layer), [])
    if entry["class_name"] in ("Bidirectional", "TimeDistributed"):
        inner = [Part(inside, entry["config"]["layer"]) for inside in private.sublayers(layer)]
    return {key: cell for half in inner for key, cell in _from_cudnn(builder, half).items()}


def _in_keras_layout(cell: Any, weight: Any, values: np.ndarray) -> np.ndarray:
    """cuDNN reads each gate's block as (units, inputs), and has a second bias for the state."""
    if weight is cell.bias:
        return values.reshape(2, -1) if cell.has_recurrent_bias else values.reshape(2, -1).sum(0)
    return np.hstack([gate.reshape(cell.units, -1).T for gate in np.hsplit(values, len(cell.gates))])


def finish(model: keras.Model, filled: Collection[int]) -> None:
    """Check that the weights with these ids are all of a model's, and have its layers take them in."""
    if missing := [weight.path for weight in model.weights if id(weight) not in filled]:
        raise ValueError(f"it has no values for {missing[0]!r}.")
    for layer in private.all_layers(model):
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
