"""The folder in which a job keeps finished shards until its output is whole.

A shard's file is named by a digest of the model and of the arrays that the model was given. So a saved
result is reused only for the very same work, whatever became of the files and options in between.
"""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import filelock
import pyarrow as pa

from serving.errors import ServingError

FORMAT = 1


class JobFolder:
    """Holds `job.json`, a lock, `shards/DIGEST.arrow`, and `scratch/` for files still being written."""

    def __init__(self, path: Path) -> None:
        self.shards, self.scratch = path / "shards", path / "scratch"
        manifest = path / "job.json"
        if manifest.exists():
            try:
                newer = (version := json.loads(manifest.read_bytes())["format"]) > FORMAT
            except (ValueError, KeyError, TypeError):
                raise ServingError(f"{manifest} is damaged. Delete {path} to start the job anew.") from None
            if newer:
                raise ServingError(
                    f"{path} has format {version}, and this release reads up to {FORMAT}. "
                    "Upgrade keras-gated, or delete that folder to start the job anew."
                )
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        self.shards.mkdir(exist_ok=True)
        (self.scratch / "job.json").write_text(json.dumps({"format": FORMAT}))
        (self.scratch / "job.json").replace(manifest)
        self.inherited = {file.stem for file in self.shards.glob("*.arrow")}

    def load(self, digest: str) -> pa.Table | None:
        """Return a shard that an earlier run saved, unless it is missing or damaged."""
        if digest in self.inherited:
            with (
                suppress(OSError, pa.ArrowException),
                pa.OSFile(str(self.shards / f"{digest}.arrow")) as file,
            ):
                return pa.ipc.open_file(file).read_all()
        return None

    def save(self, digest: str, results: pa.Table) -> None:
        """Keep a shard's results, whole or not at all."""
        draft = self.scratch / f"{digest}.arrow"
        with pa.OSFile(str(draft), "wb") as file, pa.ipc.new_file(file, results.schema) as writer:
            writer.write_table(results)
        draft.replace(self.shards / draft.name)


@contextmanager
def claim(output: Path) -> Iterator[JobFolder]:
    """Open the folder beside an output for this process alone. It stays only if there is work to resume."""
    path = output.with_name(f"{output.name}.job")
    path.mkdir(parents=True, exist_ok=True)
    if {entry.name for entry in path.glob("[!.]*")} - {"job.json", "lock", "shards", "scratch"}:
        raise ServingError(f"The job needs the folder {path}, which holds other files. Move them.")
    try:
        lock = filelock.FileLock(path / "lock").acquire(blocking=False)
    except filelock.Timeout:
        raise ServingError(
            f"Another job is writing {output}. Wait for it, or choose another output."
        ) from None
    with lock:
        folder, finished = JobFolder(path), False
        try:
            yield folder
            finished = True
        finally:
            resumable = not finished and any(folder.shards.iterdir())
            shutil.rmtree(folder.scratch if resumable else path, ignore_errors=True)
