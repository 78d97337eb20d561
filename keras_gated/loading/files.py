"""`load_model`."""

import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_gated.loading import stores
from keras_gated.loading.configs import MASKS_LOST, Release, refuse_code, updated
from keras_gated.loading.graphs import Builder

MAX_CONFIG = 2**28  # bytes


def load_model(path: str | os.PathLike[str], custom_objects: dict[str, Any] | None = None) -> keras.Model:
    """Open a .keras or .h5 file of any Keras from 2.0 on. The model gives the results that it gave there.

    Recurrent layers from before Keras 3.16 become ours, as today's stock layers treat masks otherwise.
    No code in the file is run, and the model is not compiled.

    Args:
        path: The file, whatever its name ends in.
        custom_objects: The model's own classes and functions by name, unless they are registered.

    Raises:
        ValueError: If the file cannot be opened. The message has the cause.
    """
    path = Path(path)
    try:
        with keras.saving.custom_object_scope(custom_objects or {}):
            if path.is_file() and h5py.is_hdf5(path):
                return _from_hdf5(path)
            if zipfile.is_zipfile(path):
                return _from_archive(path)
            if (path / "config.json").is_file():  # saved with zipped=False
                with tempfile.TemporaryDirectory() as scratch:
                    return _from_archive(Path(shutil.make_archive(f"{scratch}/model", "zip", path)))
        raise ValueError(_what_it_is(path))
    except MemoryError:
        raise
    except Exception as error:  # a damaged file raises errors of many kinds
        raise ValueError(f"Cannot load {path}: {_cause(error)}") from error


def _from_hdf5(path: Path) -> keras.Model:
    with h5py.File(path, "r") as file:
        if "model_config" not in file.attrs:
            raise ValueError("it holds weights but no model. Build the model, and call its `load_weights`.")
        weights = stores.member(file, "model_weights")
        version = stores.text(file.attrs.get("keras_version", weights.attrs.get("keras_version", "1")))
        if stores.text(file.attrs.get("backend", "")) in ("theano", "cntk") and "Conv" in str(
            file.attrs["model_config"]
        ):
            raise ValueError(
                "its convolutions were trained on Theano or CNTK. Save it from Keras 2.2 on TensorFlow."
            )
        builder = Builder(Release.of(version))
        model = builder.model(json.loads(stores.text(file.attrs["model_config"])))
        stores.fill_by_name(builder, model, weights)
        return model


def _from_archive(path: Path) -> keras.Model:
    with zipfile.ZipFile(path) as archive, tempfile.TemporaryDirectory() as scratch:
        if missing := {"config.json", "metadata.json"} - set(archive.namelist()):
            raise ValueError(f"it is a zip archive, but not a Keras model: it has no {min(missing)}.")
        if max(archive.getinfo(name).file_size for name in ("config.json", "metadata.json")) > MAX_CONFIG:
            raise ValueError(f"its configuration is over the limit of {MAX_CONFIG:,} bytes.")
        release = Release.of(json.loads(archive.read("metadata.json"))["keras_version"])
        config = json.loads(archive.read("config.json"))
        if release.number < (3, 0):
            model = (builder := Builder(release)).model(config)
            with h5py.File(archive.extract("model.weights.h5", scratch), "r") as file:
                stores.fill_by_place(builder, model, file, archive)
            return model
        refuse_code(config)
        if release.number < MASKS_LOST or path.suffix != ".keras":
            with zipfile.ZipFile(path := Path(scratch, "model.keras"), "w") as copy:
                copy.writestr("config.json", json.dumps(updated(config, release)))
                for name in set(archive.namelist()) - {"config.json"}:
                    with archive.open(name) as old, copy.open(name, "w", force_zip64=True) as new:
                        shutil.copyfileobj(old, new)
        return keras.saving.load_model(path, compile=False, safe_mode=True)


def _what_it_is(path: Path) -> str:
    if not path.exists():
        return "there is no such file. Save one with `model.save('model.keras')`."
    if (path / "saved_model.pb").exists():
        return "it is a SavedModel, which has no Keras layers. Save a .keras or .h5 file from the same Keras."
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"version https://git-lfs"):
            return "it is a Git LFS pointer, and not the model itself. Run `git lfs pull`."
        if start.startswith(b"PK"):
            return "the archive is cut short. Copy or download it again."
    return "it is neither a .keras archive nor an HDF5 file."


def _cause(error: BaseException) -> str:
    """Keras wraps a cause in the whole configuration of each layer around it."""

    def chain(own: BaseException | None) -> Iterator[BaseException]:
        while own is not None:
            yield own
            own = own.__cause__ or (None if own.__suppress_context__ else own.__context__)

    text = " ".join(map(str, chain(error)))
    if unknown := re.search(r"Could not (?:locate|deserialize) (?:class|function) '([^']+)'", text):
        return (
            f"it uses {unknown[1]!r}, which Keras does not have. If that is your own, pass it in "
            "`custom_objects`, or register it and name its module with --import."
        )
    cause = str(error).rpartition("Exception encountered: ")[2].split("Full object config")[0].strip()
    return cause[:600] if isinstance(error, ValueError | TypeError) else f"it is damaged ({error!r:.300})."
