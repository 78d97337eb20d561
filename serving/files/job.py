"""Runs a model over an input file into an output file, and resumes after an interruption."""

import os
import shutil
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import pyarrow as pa
from tqdm import tqdm

from serving.atomic import replacing
from serving.engine import Engine
from serving.errors import ServingError
from serving.files import job_folder, nested, runners, shards
from serving.files.job_folder import JobFolder
from serving.files.readers import open_source
from serving.files.shards import Shard
from serving.files.source import ReadOptions, list_files
from serving.files.writers import choose_writer
from serving.model import Model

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
    """

    features: dict[str, Sequence[str]]
    written: int = 0
    rejected: int = 0
    resumed: int = 0
    outdated: int = 0


def predict_file(
    model: StrPath,
    source: StrPath,
    output: StrPath,
    options: ReadOptions | None = None,
    *,
    rejects: StrPath | None = None,
    spreadsheet: bool = False,
    scheduler: str | None = None,
    threads: int | None = None,
    shard_size: int = shards.SHARD_RECORDS,
    progress: bool = False,
) -> JobReport:
    """Write the model's result for each sequence of a file, in order and with its id.

    The output appears whole or not at all. After an interruption, the same call resumes.

    Args:
        model: An exported ONNX file.
        source: A Parquet file or folder, or a .jsonl, .npy, .npz or .csv file.
        output: A .parquet, .jsonl or .csv file.
        options: Which columns to read, and how.
        rejects: A file of one of the output's formats for the place and cause of each bad record.
            Without it, a bad record stops the job.
        spreadsheet: In CSV, write ids as ="007", which a spreadsheet shows unchanged.
        scheduler: The address of a Dask scheduler, whose workers then run the model.
        threads: How many cores to use here. By default, all.
        shard_size: The most records in one unit of saved work.
        progress: Show a progress bar.
    """
    source, targets = Path(source), [Path(path).resolve() for path in (output, rejects) if path is not None]
    _check_targets(targets, [Path(model), source])
    engine = Engine(Model(model, threads))
    inputs, outputs = engine.signature.inputs, engine.signature.outputs
    writer = choose_writer(Path(output), outputs, spreadsheet)
    rejects_writer = None if rejects is None else choose_writer(Path(rejects), (), spreadsheet)
    stamps = _stamps(source)
    opened = open_source(source, inputs, options or ReadOptions())
    report = JobReport({tensor.name: names for tensor, names in zip(inputs, opened.features, strict=False)})
    schema = _schema(opened.id_field, {tensor.name: nested.arrow_type(tensor) for tensor in outputs})
    rejects_schema = _schema(opened.id_field, {"place": pa.string(), "cause": pa.string()})

    with job_folder.claim(targets[0]) as folder:
        drafts = [folder.scratch / name for name in ("output", "rejects")]
        with ExitStack() as stack:
            runner = stack.enter_context(
                runners.cluster(engine.model, scheduler) if scheduler else runners.local(engine)
            )
            write = stack.enter_context(writer(drafts[0], schema, outputs))
            reject = rejects_writer and stack.enter_context(rejects_writer(drafts[1], rejects_schema, ()))
            bar = stack.enter_context(tqdm(total=opened.total, unit=" records", disable=not progress))
            pending = shards.cut(engine.signature, opened.items, shard_size, strict=reject is None)
            for shard, results in _finish(pending, runner, folder, engine.model.fingerprint, report):
                good, bad = shards.settle(shard, results)
                if bad:
                    if reject is None:
                        raise shards.refusal(bad[0])
                    reject(pa.table(list(zip(*bad, strict=True)), schema=rejects_schema))
                if good:
                    ids = pa.array(good, opened.id_field.type)
                    write(pa.table([ids, *results.columns], schema=schema))
                report.written, report.rejected = report.written + len(good), report.rejected + len(bad)
                bar.update(len(shard.labels))
        if _stamps(source) != stamps:
            raise ServingError(f"{source} changed while it was being read. Run the command again.")
        if not report.written + report.rejected:
            raise ServingError(f"{source} holds no records, so {output} was not written.")
        for draft, target in reversed(list(zip(drafts, targets, strict=False))):
            _publish(draft, target)
    return report


def _finish(
    pending: Iterable[Shard], runner: runners.Runner, folder: JobFolder, fingerprint: str, report: JobReport
) -> Iterator[tuple[Shard, pa.Table]]:
    """Yield each shard with its results, in order: saved ones, or new ones once they are saved."""
    begun: deque[tuple[Shard, Callable[[], pa.Table]]] = deque()
    unused = set(folder.inherited)

    def wait_and_save(wait: Callable[[], pa.Table], digest: str) -> pa.Table:
        folder.save(digest, results := wait())
        return results

    def drain(keep: int) -> Iterator[tuple[Shard, pa.Table]]:
        while len(begun) > keep:
            shard, wait = begun.popleft()
            yield shard, wait()

    for shard in pending:
        digest = shard.digest(fingerprint)
        unused.discard(digest)
        if (saved := folder.load(digest)) is None:
            begun.append((shard, partial(wait_and_save, runner.start(shard.records), digest)))
        else:
            report.resumed += saved.num_rows
            begun.append((shard, saved.slice))
        shard.records = []
        yield from drain(runner.depth())
    yield from drain(0)
    report.outdated = len(unused)


def _schema(id_field: pa.Field, columns: dict[str, pa.DataType]) -> pa.Schema:
    renamed = [(f"{name}_output" if name == id_field.name else name, kind) for name, kind in columns.items()]
    return pa.schema([(id_field.name, id_field.type), *renamed])


def _check_targets(targets: Sequence[Path], sources: Sequence[Path]) -> None:
    if len(set(targets)) < len(targets):
        raise ServingError("The output and the rejects file are the same. Choose two names.")
    for target in targets:
        if target.is_dir():
            raise ServingError(f"{target} is a folder. Give the name of a file to write.")
        for source in sources:
            if target.is_relative_to(source.resolve()):
                raise ServingError(f"Writing {target} would change the input {source}. Write elsewhere.")


def _stamps(source: Path) -> list[tuple[Path, int, int]]:
    return [(file, file.stat().st_size, file.stat().st_mtime_ns) for file in list_files(source)]


def _publish(draft: Path, target: Path) -> None:
    """Replace the target only with bytes that are on the disk, and keep who may read it."""
    with draft.open("rb+") as file:
        os.fsync(file.fileno())
    if target.exists():
        shutil.copymode(target, draft)
    try:
        draft.replace(target)
    except OSError:  # the rejects file may go to another disk, or to a new folder
        with replacing(target) as staged:
            shutil.copy(draft, staged)
