"""Runs a model over an input file into an output file, and resumes after an interruption."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from serving.atomic import replacing
from serving.errors import ServingError
from serving.files import job_folder, runners
from serving.files.job_folder import JobFolder
from serving.files.opening import AUDIO, list_files
from serving.files.readers import open_source
from serving.files.writers import choose_writer
from serving.runtime import shards
from serving.runtime.engine import Engine
from serving.runtime.model import LoadOptions, Model
from serving.runtime.records import Record
from serving.runtime.session import Providers
from serving.runtime.shards import Shard
from serving.runtime.tasks import Predict, Task
from serving.tables.accounts import Accounts, describe_fault
from serving.tables.options import ReadOptions
from serving.tables.source import Needs, Source

StrPath = str | os.PathLike[str]


@dataclass
class JobReport:
    """What a job did.

    Attributes:
        features: For each of the model's inputs, the columns that fed it, where the file names them.
        written: Records in the output.
        rejected: Records in the rejects file.
        resumed: Records whose results were taken from an interrupted run.
        outdated: Shards of an interrupted run that went unused, as the model, input or options changed.
        notes: What was made of the file, such as the format of its times.
    """

    features: dict[str, Sequence[str]]
    written: int = 0
    rejected: int = 0
    resumed: int = 0
    outdated: int = 0
    notes: list[str] = field(default_factory=list)


def predict_file(
    model: StrPath,
    source: StrPath,
    output: StrPath,
    options: ReadOptions | None = None,
    *,
    task: Task | None = None,
    rejects: StrPath | None = None,
    spreadsheet: bool = False,
    scheduler: str | None = None,
    threads: int | None = None,
    providers: Providers | None = None,
    kernel: bool = True,
    states: Mapping[str, str] | None = None,
    shard_size: int = shards.SHARD_RECORDS,
    progress: bool = False,
) -> JobReport:
    """Write the model's result for each sequence of a file, or each window, in order and with its id.

    The output appears whole or not at all. After an interruption, the same call resumes.

    Args:
        model: An exported ONNX file.
        source: A Parquet, WAV or FLAC file, a folder of those, or a .jsonl, .npy, .npz or .csv file.
        output: A .parquet, .jsonl or .csv file. From audio to a waveform, a .wav file or a folder for them.
        options: Which columns to read, and how.
        task: `Generate(...)`, `Forecast(...)` or `DecodeCtc(...)`, instead of the model's outputs.
        rejects: A file of one of the output's formats for the place and cause of each bad record.
            Without it, a bad record stops the job.
        spreadsheet: In CSV, write ids as ="007", which a spreadsheet shows unchanged.
        scheduler: The address of a Dask scheduler, whose workers then run the model.
        threads: How many cores to use here. By default, all.
        providers, kernel, states: As for `Predictor`.
        shard_size: The most records in one unit of saved work.
        progress: Show a progress bar.
    """
    source, targets = Path(source), [Path(path).resolve() for path in (output, rejects) if path is not None]
    stamps = _stamps(source)
    sources = [Path(model), source, *(file for file, *_ in stamps)]
    has_audio = any(file.suffix.lower() in AUDIO for file in sources)
    is_folder = has_audio and (targets[0].is_dir() or not targets[0].suffix)
    is_sound = is_folder or (has_audio and targets[0].suffix.lower() == ".wav")
    _check_targets(targets, sources, is_folder)
    engine, task = Engine(Model(model, threads, LoadOptions(providers, kernel, states))), task or Predict()
    is_csv = targets[0].suffix.lower() == ".csv"
    needs = Needs.of(engine, task, has_times=is_csv)
    writer = None if is_sound else choose_writer(Path(output), spreadsheet)
    rejects_writer = None if rejects is None else choose_writer(Path(rejects), spreadsheet)

    with job_folder.claim(targets[0]) as folder:
        drafts = [folder.scratch / name for name in ("output", "rejects")][: len(targets)]
        with ExitStack() as stack:
            opened = open_source(source, needs, options or ReadOptions(), folder.scratch)
            stack.enter_context(closing(opened.records))  # type: ignore[type-var]
            if writer is None:
                from serving.files.audio import WavWriter

                writer = WavWriter(opened, needs, engine, is_folder)
            features = {
                tensor.name: names for tensor, names in zip(needs.inputs, opened.features, strict=False)
            }
            report, accounts = JobReport(features, notes=opened.notes), Accounts(opened, needs.outputs)
            arrange, keys = _arrangement(opened, needs, accounts, is_flat=is_csv or opened.has_layout)
            runner = stack.enter_context(
                runners.cluster(engine.model, task, scheduler) if scheduler else runners.local(engine, task)
            )
            write = stack.enter_context(writer(drafts[0], arrange(accounts.results([]), []).schema, keys))
            reject = rejects_writer and stack.enter_context(
                rejects_writer(drafts[1], accounts.rejects_schema, len(accounts.rejects_schema))
            )
            bar = stack.enter_context(tqdm(total=opened.total, unit=" records", disable=not progress))
            pending = shards.cut(engine, task, accounts.read(), shard_size, strict=reject is None)
            fingerprint = engine.model.fingerprint + (repr(states) if states else "")
            for shard in _finish(pending, runner, folder, fingerprint, task, report):
                table = accounts.results(shard.records)
                if shard.is_new:
                    folder.save(shard.digest, shard.fed, table.drop_columns(accounts.keys))
                if bad := [record for record in shard.records if record.fault]:
                    if reject is None:
                        raise ServingError(
                            f"{describe_fault(bad[0])} (To set bad records aside, add --rejects bad.jsonl.)"
                        )
                    reject(accounts.rejects(bad))
                if table.num_rows:
                    write(arrange(table, shard.records))
                bar.update(len(shard.records))
        if _stamps(source) != stamps:
            raise ServingError(f"{source} changed while it was being read. Run the command again.")
        accounts.check(source)
        report.written, report.rejected = accounts.written, accounts.rejected
        if is_folder:  # file by file, so that whatever else the folder holds stays
            files = sorted(file for file in drafts[0].rglob("*") if file.is_file())
            places = [targets[0] / file.relative_to(drafts[0]) for file in files]
            _check_targets([place.resolve() for place in places], sources[:2], is_folder=False)
            drafts[:1], targets[:1] = files, places
        _publish(drafts, targets)
    return report


def _finish(
    pending: Iterable[Shard],
    runner: runners.Runner,
    folder: JobFolder,
    fingerprint: str,
    task: Task,
    report: JobReport,
) -> Iterator[Shard]:
    """Yield each shard in order, once its records have their outputs, saved or new, or their faults."""
    started: deque[tuple[Shard, Callable[[], object]]] = deque()
    unused = set(folder.inherited)

    def drain(keep: int) -> Iterator[Shard]:
        while len(started) > keep:
            shard, wait = started.popleft()
            wait()
            yield shard

    for shard in pending:
        shard.sign(
            fingerprint + ("" if task == Predict() else repr(task)), with_positions=task.uses_positions
        )
        unused.discard(shard.digest)
        restored = folder.restore(shard.digest, shard.fed)
        report.resumed += restored
        todo = [record for record in shard.fed if not record.outputs] if restored else shard.fed
        shard.is_new = bool(todo)
        started.append((shard, runner.start(todo) if todo else lambda: None))
        yield from drain(runner.depth())
    yield from drain(0)
    report.outdated = len(unused)


def _arrangement(
    source: Source, needs: Needs, accounts: Accounts, is_flat: bool
) -> tuple[Callable[[pa.Table, Sequence[Record]], pa.Table], int]:
    """How some records' results become the output's rows, and how many of its columns are no results."""
    if not is_flat:
        return lambda table, _: table, len(accounts.keys)
    from serving.tables.results import FlatResults

    flatten = FlatResults(source, needs.outputs, needs.horizon)
    return lambda table, records: flatten(table, accounts.times(records)), flatten.keys


def _check_targets(targets: Sequence[Path], sources: Sequence[Path], is_folder: bool) -> None:
    if len(set(targets)) < len(targets):
        raise ServingError("The output and the rejects file are the same. Choose two names.")
    # A folder's files may lie in other folders, behind links.
    inside = {*sources, *(file.parent for file in sources[2:] if sources[1].is_dir())}
    if is_folder and targets[0].is_file():
        raise ServingError(f"{targets[0]} is a file. Give a folder to write, or a name that ends in .wav.")
    for target in targets:
        if target.is_dir() and not (is_folder and target is targets[0]):
            raise ServingError(f"{target} is a folder. Give the name of a file to write.")
        for source in inside:
            if target.is_relative_to(source.resolve()):
                raise ServingError(f"Writing {target} would change the input {source}. Write elsewhere.")


def _stamps(source: Path) -> list[tuple[Path, int, int]]:
    return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in list_files(source)]


def _publish(drafts: Sequence[Path], targets: Sequence[Path]) -> None:
    """Replace the targets only once all the bytes are on the disk, and keep who may read them."""
    for draft, target in zip(drafts, targets, strict=True):
        with draft.open("rb+") as file:
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
    for draft, target in reversed(list(zip(drafts, targets, strict=True))):
        try:
            draft.replace(target)
        except OSError:  # the rejects file may go to another disk, or to a new folder
            with replacing(target) as staged:
                shutil.copy(draft, staged)
