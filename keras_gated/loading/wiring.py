"""Connects the layers of a functional model, as its configuration lists their calls."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
from keras import layers

from keras_gated.compat import private
from keras_gated.loading.configs import legal_name, updated
from keras_gated.loading.releases import Release

Reference = tuple[str, int, int]
"""A tensor: a layer's name, which of its calls, and which of that call's outputs."""


class Wiring:
    """Makes only the calls that the outputs need, so a loss drops out with the inputs that only it reads.

    Args:
        config: The model's.
        layer_of: Makes the layer of an entry. It is asked once for each that is needed.
    """

    def __init__(self, config: dict[str, Any], release: Release, layer_of: Callable[[Any], Any]) -> None:
        self._config, self._release, self._layer_of = config, release, layer_of
        self._entries = {entry["name"]: entry for entry in config["layers"]}
        self._layers: dict[str, Any] = {}
        self._results: dict[tuple[str, int], list[Any]] = {}

    def model(self, outputs: Sequence[str] = ()) -> keras.Model:
        """The model, cut at the layers of these names if there are any."""
        for name in outputs:
            if len(self._entries[name]["inbound_nodes"]) > 1:
                raise ValueError(f"its layer {name!r} is called several times, so it has no one output.")
        wanted = [self._call_of(r) for r in self._references(self._config["output_layers"])]
        self._make([(name, 0) for name in outputs] or wanted)
        if outputs:
            results = [y for name in outputs for y in self._results[name, 0]]
        else:
            results = self._resolved(self._config["output_layers"])
        return keras.Model(_single(self._inputs()), _single(results), name=self._config.get("name"))

    def _inputs(self) -> Any:
        def is_used(part: Any) -> bool:
            return any(self._call_of(reference) in self._results for reference in self._references(part))

        def used(part: Any) -> Any:
            if self._reference(part):
                return self._resolved(part)
            if isinstance(part, dict):
                return {key: used(inner) for key, inner in part.items() if is_used(inner)}
            return [used(inner) for inner in part if is_used(inner)]

        return used(self._config["input_layers"])

    def _call_of(self, reference: Reference) -> tuple[str, int]:
        """Keras 2 counts the making of a nested model as its first call, and does not list that."""
        name, call, _ = reference
        entry = self._entries[name]
        if entry["class_name"] == "InputLayer":
            return name, 0
        if "layers" not in entry["config"] and not isinstance(entry["config"], list):
            return name, call
        counted = (
            c for n, c, _ in self._references([self._config["output_layers"], self._nodes]) if n == name
        )
        return name, call - min(counted)

    @property
    def _nodes(self) -> list[Any]:
        return [entry["inbound_nodes"] for entry in self._entries.values()]

    def _make(self, calls: Sequence[tuple[str, int]]) -> None:
        """Depth first, on a list, as a model may be deeper than Python's stack."""
        waiting, begun = list(reversed(calls)), set()
        while waiting:
            name, number = call = waiting[-1]
            entry = self._entries[name]
            if call in self._results:
                waiting.pop()
            elif entry["class_name"] == "InputLayer":
                self._results[call] = [input_of(entry["config"])]
            elif missing := [
                other
                for other in map(self._call_of, self._references(entry["inbound_nodes"][number]))
                if other not in self._results
            ]:
                if call in begun:
                    raise ValueError(f"it is damaged: its layer {name!r} depends on its own output.")
                begun.add(call)
                waiting += reversed(missing)
            else:
                if name not in self._layers:
                    self._layers[name] = self._layer_of(entry)
                self._results[call] = keras.tree.flatten(self._call(entry, entry["inbound_nodes"][number]))
                if not isinstance(self._layers[name], keras.Operation):  # its own name may be a layer's
                    private.name_operation(self._results[call][0], f"{legal_name(name)}_call_{number}")

    def _call(self, entry: dict[str, Any], node: Any) -> Any:
        layer = self._layers[entry["name"]]
        if isinstance(node, dict) and "args" in node:  # Keras 3
            return layer(*self._resolved(node["args"]), **self._resolved(node["kwargs"]))
        first = node
        while not _is_leaf(first):
            first = next(iter(first.values() if isinstance(first, dict) else first))
        options = self._resolved(first[3]) if len(first) > 3 else {}
        x = _single(self._resolved(node))
        if isinstance(layer, layers.RNN | layers.Bidirectional):
            options = {name: value for name, value in options.items() if value is not None}
            if isinstance(x, list):
                x, options = x[0], options | {"initial_state": x[1:]}
        if entry["class_name"].endswith("Attention") and entry["config"].get("causal"):
            options["use_causal_mask"] = True
        if entry["class_name"] == "MultiHeadAttention" and "value" in options:
            return layer(x, options.pop("value"), **options)
        return layer(x, **options)

    def _reference(self, value: Any) -> Reference | None:
        if isinstance(value, dict) and value.get("class_name") == "__keras_tensor__":
            value = updated(value["config"]["keras_history"], self._release)
        return (value[0], value[1], value[2]) if _is_leaf(value) and value[0] in self._entries else None

    def _references(self, value: Any) -> Iterator[Reference]:
        if reference := self._reference(value):
            yield reference
            value = value[3:] if isinstance(value, list) else None
        for part in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
            yield from self._references(part)

    def _resolved(self, value: Any) -> Any:
        if reference := self._reference(value):
            return self._results[self._call_of(reference)][reference[2]]
        if _is_leaf(value) and value[0] == "_CONSTANT_VALUE":
            return value[2]
        if isinstance(value, list):
            return list(map(self._resolved, value))
        if not isinstance(value, dict):
            return value
        kind = value.get("class_name")
        if kind == "__tuple__":
            items = self._resolved(value["items"] if "items" in value else value["config"]["value"])
            return items if self._release.is_before(3, 0) else tuple(items)
        if kind in ("__tensor__", "__numpy__", "__slice__", "__ellipsis__") and "config" in value:
            return keras.saving.deserialize_keras_object(value, safe_mode=True)
        return {key: self._resolved(part) for key, part in value.items()}


def input_of(config: dict[str, Any], suffix: str = "") -> Any:
    shape, dtype = config.get("batch_input_shape", config.get("batch_shape")), config.get("dtype")
    return keras.Input(
        batch_shape=shape["items"] if isinstance(shape, dict) else shape,
        dtype=dtype if isinstance(dtype, str) else None,
        name=legal_name(config["name"]) + suffix,
    )


def _is_leaf(value: Any) -> bool:
    return (
        isinstance(value, list)
        and len(value) in (3, 4)
        and isinstance(value[0], str)
        and type(value[1]) is int
    )


def _single(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value
