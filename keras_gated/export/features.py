"""Puts the names of the inputs' features in a signature."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

from serving.records import describe_shape
from serving.signature import Signature, Tensor

Features = Iterable[str] | Mapping[str, Iterable[str]] | None


def with_features(signature: Signature, given: Features, known: Mapping[int, Sequence[str]]) -> Signature:
    """Name the features as given, or else as `known` from training, by the input's position."""
    names = [tensor.name for tensor in signature.inputs]
    if given is not None and not isinstance(given, Mapping):
        if len(names) > 1:
            raise ValueError(f"The model has the inputs {names}, so `features` must be a dict by input.")
        given = {names[0]: given}
    if unknown := [name for name in given or () if name not in names]:
        raise ValueError(f"`features` names the input {unknown[0]!r}, but the model's inputs are {names}.")
    inputs = [
        dataclasses.replace(t, features=_checked(t, (given or {}).get(t.name, known.get(index, ()))))
        for index, t in enumerate(signature.inputs)
    ]
    return dataclasses.replace(signature, inputs=tuple(inputs))


def _checked(tensor: Tensor, given: Iterable[str]) -> tuple[str, ...]:
    names = tuple(given)
    if isinstance(given, str) or not all(isinstance(name, str) and name.strip() for name in names):
        raise ValueError(f"`features` must be a list of names. Received: {given!r}")
    if len(set(names)) < len(names):
        raise ValueError(f"`features` has a name twice. Received: {list(names)}")
    is_one_a_step = len(names) == 1 and len(tensor.shape) <= 1
    if names and not is_one_a_step and tensor.shape[-1:] != (len(names),):
        raise ValueError(
            f"`features` has {len(names)} names, but input {tensor.name!r} takes {describe_shape(tensor)}. "
            "Give one for each value on its last axis."
        )
    return tuple(map(str, names))
