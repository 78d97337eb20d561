"""`load_model`."""

import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_gated.loading import functions, masks, saved_losses, stores
from keras_gated.loading.configs import updated
from keras_gated.loading.graphs import MODELS, Builder
from keras_gated.loading.releases import Release

MAX_CONFIG = 2**28  # bytes


def load_model(
    path: str | os.PathLike[str],
    custom_objects: dict[str, Callable[..., object]] | None = None,
    *,
    weights: str | os.PathLike[str] | None = None,
    outputs: str | Sequence[str] | None = None,
) -> keras.Model:
    """Open a model that any Keras from 2.0 on has saved. It gives the results that it gave there.

    Recurrent layers from before Keras 3.16 become ours, as today's stock layers treat masks otherwise.
    No code in the file is run, and the model is not compiled.

    Args:
        path: A .keras or .h5 file, whatever its name ends in; the JSON of `model.to_json`; or a Keras 2
            SavedModel.
        custom_objects: The model's own classes and functions by name, unless they are registered. A
            `Lambda` layer needs its function here, under the layer's name.
        weights: For a JSON file, what `model.save_weights` wrote.
        outputs: The names of the layers whose outputs the model should give. Later layers, such as a loss,
            are dropped with the inputs that only they read.

    Raises:
        ValueError: If the file cannot be opened. The message has the cause.
    """
    path, outputs = Path(path), [outputs] if isinstance(outputs, str) else list(outputs or ())
    try:
        with keras.saving.custom_object_scope(custom_objects or {}):
            return _open(path, None if weights is None else Path(weights), outputs)
    except MemoryError:
        raise
    except Exception as error:  # a damaged file raises errors of many kinds
        raise ValueError(f"Cannot load {path}: {_cause(error)}") from error


def _open(path: Path, weights: Path | None, outputs: Sequence[str]) -> keras.Model:
    if path.is_file() and _start(path).lstrip().startswith(b"{"):
        return _from_json(path, weights, outputs)
    if weights is not None and path.exists():
        raise ValueError("`weights=` goes with the JSON file of `model.to_json`, and this is not one.")
    if path.is_file() and h5py.is_hdf5(path):
        return _from_hdf5(path, outputs)
    if zipfile.is_zipfile(path):
        return _from_archive(path, outputs)
    if (path / "config.json").is_file():  # saved with zipped=False
        with tempfile.TemporaryDirectory() as scratch:
            return _from_archive(Path(shutil.make_archive(f"{scratch}/model", "zip", path)), outputs)
    if (path / "saved_model.pb").is_file():
        from keras_gated.loading.checkpoints import SavedModel  # other back ends need no TensorFlow

        saved = SavedModel(path)
        saved.fill(builder := _builder(saved.config, saved.config, outputs))
        return saved_losses.remember(builder.model, None if outputs else saved.config.get("training_config"))
    raise ValueError(_what_it_is(path))


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(64)


def _builder(config: dict[str, Any], about: Any, outputs: Sequence[str]) -> Builder:
    """`about` has the file's `keras_version` and `backend`."""
    if stores.text(about.get("backend", "")) in ("theano", "cntk") and "Conv" in str(config):
        raise ValueError(
            "its convolutions were trained on Theano or CNTK. Save it from Keras 2.2 on TensorFlow."
        )
    return Builder(config, Release.of(stores.text(about.get("keras_version", "1"))), outputs)


def _from_json(path: Path, weights: Path | None, outputs: Sequence[str]) -> keras.Model:
    _check_size(path.stat().st_size)
    config = json.loads(path.read_bytes())
    if not {"class_name", "config"} <= config.keys():
        raise ValueError("it is JSON, but not what `model.to_json` writes.")
    if weights is None:
        raise ValueError("it holds an architecture alone. Name its weights with `weights=` (--weights-file).")
    if "keras_version" not in config and "module" in config:
        config["keras_version"] = _keras_3_version(config)
    builder = _builder(config, config, outputs)
    if weights.is_file() and h5py.is_hdf5(weights):
        stores.fill(builder, weights)
    elif Path(f"{(prefix := str(weights).removesuffix('.index'))}.index").is_file():
        from keras_gated.loading.checkpoints import Checkpoint

        Checkpoint(Path(prefix)).fill(builder)
    else:
        fault = (
            "is neither an HDF5 file nor a TensorFlow checkpoint" if weights.exists() else "does not exist"
        )
        raise ValueError(f"{weights} {fault}. Give what `model.save_weights` wrote.")
    return builder.model


def _keras_3_version(config: dict[str, Any]) -> str:
    """Keras 3's JSON does not say which release wrote it. That matters only to masks."""
    if masks.may_have_masks(config):
        raise ValueError(
            "it does not say which Keras wrote it, and what its masks mean depends on that. Add an entry "
            "such "
            'as "keras_version": "3.5.0" at its top level.'
        )
    return keras.__version__


def _from_hdf5(path: Path, outputs: Sequence[str]) -> keras.Model:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise ValueError(
                "it holds weights but no model. Open the JSON file of its architecture, and name this one "
                "with `weights=` (--weights-file)."
            )
        about = {**stores.member(file, "model_weights").attrs, **file.attrs}
    builder = _builder(json.loads(stores.text(about["model_config"])), about, outputs)
    stores.fill(builder, path)
    compiled = json.loads(stores.text(about.get("training_config", "null")))
    return saved_losses.remember(builder.model, None if outputs else compiled)


def _check_size(size: int) -> None:
    if size > MAX_CONFIG:
        raise ValueError(f"its configuration is over the limit of {MAX_CONFIG:,} bytes.")


def _from_archive(path: Path, outputs: Sequence[str]) -> keras.Model:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        if missing := {"config.json", "metadata.json"} - set(archive.namelist()):
            raise ValueError(f"it is a zip archive, but not a Keras model: it has no {min(missing)}.")
        _check_size(max(archive.getinfo(name).file_size for name in ("config.json", "metadata.json")))
        about, config = (json.loads(archive.read(name)) for name in ("metadata.json", "config.json"))
        release = Release.of(about["keras_version"])
        is_current = not release.is_before(*masks.MASKS_LOST)
        has_old_masks = not is_current and masks.may_have_masks(config)
        is_changed = config["class_name"] in MODELS and (has_old_masks or functions.code_in(config))
        if release.is_before(3, 0) or outputs or is_changed:
            builder = _builder(config, about, outputs)
            archive.extractall(scratch)
            stores.fill(builder, Path(scratch, "model.weights.h5"), Path(scratch, "assets"))
            return saved_losses.remember(builder.model, None if outputs else config.get("compile_config"))
        functions.refuse_code(config)
        if not is_current or path.suffix != ".keras":
            with zipfile.ZipFile(path := Path(scratch, "model.keras"), "w") as copy:
                copy.writestr("config.json", json.dumps(updated(config, release)))
                for name in set(archive.namelist()) - {"config.json"}:
                    with archive.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
        return saved_losses.remember(model, config.get("compile_config"))


def _what_it_is(path: Path) -> str:
    if not path.exists():
        return "there is no such file. Save one with `model.save('model.keras')`."
    if path.is_file():
        start = _start(path)
        if start.startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer, and not the model itself. Run `git lfs pull`."
        if start.startswith(b"PK"):
            return "the archive is cut short. Copy or download it again."
    return "it is not a .keras archive, an HDF5 file, a JSON architecture or a SavedModel."


def _cause(error: BaseException) -> str:
    """Keras wraps a cause in the whole configuration of each layer around it."""

    def chain(link: BaseException | None) -> Iterator[BaseException]:
        while link is not None:
            yield link
            link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)

    text = " ".join(map(str, chain(error)))
    if unknown := re.search(r"Could not (?:locate|deserialize) (?:class|function) '([^']+)'", text):
        return (
            f"it uses {unknown[1]!r}, which Keras does not have. If that is your own, pass it in "
            "`custom_objects`, or register it and name its module with --import."
        )
    cause = str(error).rpartition("Exception encountered: ")[2].split("Full object config")[0].strip()
    return cause[:600] if isinstance(error, ValueError | TypeError) else f"it is damaged ({error!r:.300})."
