"""The models that a server has, kept in step with their files. Requests never name a path."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from serving.errors import ModelError, ServingError
from serving.runtime.model import LoadOptions, Model
from serving.runtime.session import check_providers
from serving.server.limits import Refusal
from serving.server.log import Log
from serving.server.served import Served, ServedSequences
from serving.server.versions import FILE, folders_in, served_files

VersionKey = tuple[str, int]  # a model's name and version
Stamp = tuple[int, ...]  # changes whenever a file does; empty if there is none


class _Failure(NamedTuple):
    stamp: Stamp
    cause: str


class Repository:
    """Exports under their stems as version 1, and folders in Triton's layout, `NAME/VERSION/model.onnx`.

    One thread calls `refresh`, and any may read.
    """

    def __init__(
        self,
        paths: Sequence[str | os.PathLike[str]],
        threads: int | None,
        options: LoadOptions,
        log: Log,
    ) -> None:
        check_providers(options.providers)
        self._threads, self._options, self._log = threads, options, log
        self._folders = [Path(path) for path in paths if Path(path).is_dir()]
        self._files = [Path(path) for path in paths if not Path(path).is_dir()]
        self._loaded: dict[VersionKey, tuple[Stamp, Served]] = {}
        self._failed: dict[VersionKey, _Failure] = {}
        self._seen: dict[VersionKey, Stamp] = {}
        self._trouble, self._ignored = "", set[Path]()
        self.models: dict[str, dict[str, Served]] = {}  # each one's versions, rising
        for folder in self._folders:
            files = (file for model in folders_in(folder) for file in served_files(model)[0].values())
            if any(folder.glob("[!.]*")) and not any(file.exists() for file in files):
                raise ServingError(
                    f"{folder} holds no NAME/VERSION/{FILE}, such as tagger/1/{FILE}. Lay it out so, with no "
                    "leading zero in a version and with any that config.pbtxt names, or give the .onnx files."
                )
        self._update(self._list(), at_once=True)
        for file in self._files:
            if failure := self._failed.get((file.stem, 1)):
                raise ModelError(failure.cause)

    def find(self, name: str, version: str | None) -> Served:
        """A version of a model, by default its highest."""
        if (versions := self.models.get(name)) is None:
            raise Refusal(f"There is no model {name!r:.300}. This server has {list(self.models)}.", 404)
        if version is None:
            return next(reversed(versions.values()))
        if version not in versions:
            raise Refusal(f"Model {name!r} has no version {version!r:.300}, only {', '.join(versions)}.", 404)
        return versions[version]

    def index(self, only_ready: bool) -> list[dict[str, str]]:
        """Triton's list of the versions. The log has the cause of a failure, which may name paths."""
        states = dict.fromkeys(self._failed.copy(), {"state": "UNAVAILABLE", "reason": "It failed to load."})  # noqa: RUF024
        states |= dict.fromkeys(self._loaded.copy(), {"state": "READY"})  # noqa: RUF024
        return [
            {"name": name, "version": str(number), **states[name, number]}
            for name, number in sorted(states)
            if not only_ready or states[name, number]["state"] == "READY"
        ]

    def refresh(self, at_once: bool = False) -> None:
        """Follow the changes that the last call saw too, so that a file being written is left alone.

        `at_once` follows all, and tries again what failed.
        """
        try:
            found = self._list()
        except (OSError, ServingError) as error:
            if self._trouble != (trouble := str(error)):
                self._log(logging.ERROR, "repository_failed", error=trouble)
            self._trouble = trouble
        else:
            self._trouble = ""
            self._update(found, at_once)

    def _list(self) -> dict[VersionKey, Path]:
        """Every version's file, whether or not it exists. A model's folder itself has version -1."""
        entries = [((file.stem, 1), file) for file in self._files]
        for folder in (child for parent in self._folders for child in folders_in(parent)):
            files, ignored = served_files(folder)
            entries += [((folder.name, number), path) for number, path in ({-1: folder} | files).items()]
            for path in set(ignored) - self._ignored:
                self._ignored.add(path)
                self._log(logging.WARNING, "version_ignored", path=str(path), error="It has a leading zero.")
        found: dict[VersionKey, Path] = {}
        for key, path in entries:
            if key in found or (key[1] < 0 and (key[0], 1) in found):
                raise ServingError(
                    f"Two models have the same name and version, one of them {path}. Rename it."
                )
            found[key] = path
        return found

    def _update(self, found: dict[VersionKey, Path], at_once: bool) -> None:
        seen, self._seen = self._seen, {key: _stamp(path) for key, path in found.items()}
        self._failed = {key: failure for key, failure in self._failed.items() if key in found and not at_once}
        for key, stamp in sorted(self._seen.items(), reverse=True):
            known = [table[key][0] for table in (self._loaded, self._failed) if key in table]
            is_due = at_once or seen.get(key) == stamp
            if key[1] >= 0 and is_due and stamp not in known and (stamp or key not in self._loaded):
                self._load(key, found[key], stamp)
        gone = [key for key in self._loaded if key not in found and (at_once or key not in seen)]
        for name, version in sorted(gone):
            # The last version stays while its model's folder does, as its successor may be on its way.
            if (name, -1) not in found or any(loaded == name and n != version for loaded, n in self._loaded):
                del self._loaded[name, version]
                self._publish()
                self._log(logging.INFO, "model_unloaded", model=name, version=str(version))

    def _load(self, key: VersionKey, path: Path, stamp: Stamp) -> None:
        about = {"model": key[0], "version": str(key[1]), "path": str(path)}
        try:
            model = Model(path, self._threads, self._options, is_shared=True)
            served = (Served if model.signature.raft else ServedSequences)(*key, model)
        except Exception as error:  # whatever a file does, the versions that are loaded go on
            self._failed[key] = _Failure(stamp, str(error) or repr(error))
            self._log(logging.ERROR, "model_failed", **about, error=self._failed[key].cause)
            return
        if _stamp(path) == stamp or not self.models:
            event = "model_replaced" if key in self._loaded else "model_loaded"
            self._loaded[key] = stamp, served
            self._failed.pop(key, None)
            self._publish()
            self._log(logging.INFO, event, **about, sha256=served.model.fingerprint)

    def _publish(self) -> None:
        models: dict[str, dict[str, Served]] = {}
        for key in sorted(self._loaded):
            models.setdefault(key[0], {})[str(key[1])] = self._loaded[key][1]
        self.models = models


def _stamp(path: Path) -> Stamp:
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
