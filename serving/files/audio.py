"""Reads WAV and FLAC files as records, and writes waveforms as WAV files."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path

import numpy as np
import pyarrow as pa

from serving.errors import ServingError
from serving.files.opening import AUDIO, list_files
from serving.files.writers import Write
from serving.runtime.engine import Engine
from serving.runtime.records import Origin, Record, describe_shape
from serving.signature import Tensor
from serving.tables import nested
from serving.tables.options import ReadOptions
from serving.tables.source import Needs, Source

try:
    import soundfile
except (ImportError, OSError) as error:
    raise ServingError(f"Audio files need soundfile ({error}). Install the `audio` extra.") from None

MAX_SAMPLES = 2**28  # in a file, over all its channels
# What a header says where the writer, as to a pipe, did not know the length.
_UNKNOWN_BYTES, _UNKNOWN_FRAMES = 0x7FFF0000, 2**63 - 1
_TRIAL_SAMPLES = 30_720  # a multiple of the usual hops


def read(path: Path, inputs: Sequence[Tensor], options: ReadOptions, rate: int) -> Source:
    """A record for each file, named after it, with samples from -1 to 1. `rate` is the export's, or 0."""
    tensor, *others = inputs
    if others or "float" not in tensor.dtype or len(tensor.shape) not in (1, 2):
        raise ServingError(
            "It holds audio, so the model must have one input of floats, of shape (samples,) or (samples, "
            f"channels). It has {', '.join(f'{t.dtype} {describe_shape(t)}' for t in inputs)}."
        )
    if any(value for name, value in vars(options).items() if name not in ("window", "stride")):
        raise ServingError("It holds audio, which has no columns. Leave out the options for those.")
    notes: list[str] = []
    listed = list_files(path, notes)
    files = [file for file in listed if file.suffix.lower() in AUDIO]
    if skipped := [file.name for file in listed if file.suffix.lower() not in AUDIO]:
        notes.append(
            f"{len(skipped):,} files that are not WAV or FLAC were left out: {', '.join(skipped):.200}"
        )
    if not rate:
        rate = _common_rate(files)
        notes.append(f"The audio is at {rate:,} Hz. The export has no sample rate to compare that with.")

    def records() -> Iterator[Record]:
        for file in files:
            name = file.relative_to(path).as_posix() if path.is_dir() else file.name
            record = Record(origin=Origin(_legible(name), _legible(str(file))))
            try:
                if record.origin.id != name:
                    raise ServingError("its name is not UTF-8. Rename it.")
                record.arrays = [_samples(file, tensor, rate)]
            except soundfile.LibsndfileError as error:
                record.fault = f"it is damaged, or not audio ({error.error_string})"
            except ServingError as error:
                record.fault = str(error)
            yield record

    id_field = pa.field("id", pa.string())
    return Source(records(), files.__len__, len(files), id_field=id_field, notes=notes, sample_rate=rate)


def _legible(name: str) -> str:
    return name.encode(errors="replace").decode()


def _common_rate(files: Sequence[Path]) -> int:
    rates: dict[int, Path] = {}
    for file in files:
        with contextlib.suppress(soundfile.LibsndfileError):  # it becomes a bad record
            rates.setdefault(soundfile.info(os.fsencode(file)).samplerate, file)
    if len(rates) > 1:
        found = " and ".join(f"{file.name} is at {rate} Hz" for rate, file in list(rates.items())[:2])
        raise ServingError(f"{found}. Resample them to the model's rate, and export it with `sample_rate=`.")
    return next(iter(rates), 0)


def _samples(file: Path, tensor: Tensor, rate: int) -> np.ndarray:
    with soundfile.SoundFile(os.fsencode(file)) as sound:
        channels = tensor.shape[1] if len(tensor.shape) == 2 else 1
        if sound.samplerate != rate:
            raise ServingError(
                f"its sample rate is {sound.samplerate} Hz, and the model's {rate} Hz. Resample it."
            )
        if channels not in (None, sound.channels):
            raise ServingError(f"it has {sound.channels} channels, and the model takes {channels}. Remix it.")
        sizes = re.search(r"^data *: (\d+) \(should be (\d+)\)", sound.extra_info, re.MULTILINE)
        if sizes and int(sizes[2]) < int(sizes[1]) < _UNKNOWN_BYTES:
            raise ServingError(f"it is cut short, at {sizes[2]} of {sizes[1]} bytes. Copy it again.")
        if sound.frames == _UNKNOWN_FRAMES:
            raise ServingError("its header has no length, as when it was written to a pipe. Encode it again.")
        if sound.frames * sound.channels > MAX_SAMPLES:
            raise ServingError(f"it is over the limit of {MAX_SAMPLES:,} samples. Split it, or use a stream.")
        return sound.read(sound.frames, dtype="float32", always_2d=len(tensor.shape) == 2)


class WavWriter:
    """A `Writer` of one WAV file, or of a folder with one for each record.

    Samples stay float32, so nothing is clipped.
    """

    def __init__(self, source: Source, needs: Needs, engine: Engine, is_folder: bool) -> None:
        sounds = [tensor for tensor in needs.outputs if _may_be_sound(tensor, needs.inputs[0])]
        found = ", ".join(f"{tensor.name} {describe_shape(tensor)}" for tensor in needs.outputs)
        if sounds[1:]:
            raise ServingError(
                f"The model gives {found}, and a WAV file holds one waveform. Stack them on a last axis, as "
                "channels, or write .parquet."
            )
        if not sounds or (scale := _samples_for_each(sounds[0], engine)) < 1 / 8:
            raise ServingError(
                f"The model gives {found}, which is no waveform. Write .parquet, .jsonl or .csv."
            )
        if source.end_field:
            raise ServingError("A WAV file holds a whole recording. Leave out --window, or write .parquet.")
        if not is_folder and source.total != 1:
            raise ServingError(
                "A WAV file holds one recording. Write a folder, which is a name with no ending."
            )
        self._column, self._rate = 1 + needs.outputs.index(sounds[0]), round(source.sample_rate * scale)
        self._is_folder = is_folder

    @contextlib.contextmanager
    def __call__(self, path: Path, schema: pa.Schema, keys: int) -> Iterator[Write]:
        def write(table: pa.Table) -> None:
            sounds = nested.to_rows(table.column(self._column).combine_chunks())
            for name, samples in zip(table.column(0).to_pylist(), sounds, strict=True):
                file = (path / name).with_suffix(".wav") if self._is_folder else path
                if file.exists():
                    raise ServingError(f"Two recordings would both be written as {file.name}. Rename {name}.")
                file.parent.mkdir(parents=True, exist_ok=True)
                try:
                    soundfile.write(file, np.asarray(samples, np.float32), self._rate, "FLOAT", format="WAV")
                except soundfile.LibsndfileError as error:
                    raise OSError(f"Cannot write {file.name}: {error.error_string} Check the disk.") from None

        yield write


def _may_be_sound(y: Tensor, x: Tensor) -> bool:
    """Whether an output has samples, and up to 8 channels."""
    if "float" not in y.dtype or y.classes or y.shape[1:] not in [(), *((n,) for n in range(1, 9))]:
        return False
    return y.time_axis is not None or y.shape[:1] in ((None,), x.shape[:1])


def _samples_for_each(y: Tensor, engine: Engine) -> float:
    """How many samples an output has for each of the input's. If the export does not say, two trials do."""
    (x,) = engine.signature.inputs
    if y.time_axis is not None or y.shape[0] is not None:
        return math.prod(resize.scale / resize.divisor for resize in y.resizes)
    lengths = []
    for count in (x.shape[0] or _TRIAL_SAMPLES, x.shape[0] or 2 * _TRIAL_SAMPLES):
        clip = np.random.default_rng(0).uniform(-0.1, 0.1, (count, *(size or 1 for size in x.shape[1:])))
        outputs = engine.run_one([clip.astype(x.dtype)])[0]
        lengths.append(len(outputs[engine.signature.outputs.index(y)]))
    slope = lengths[0] / x.shape[0] if x.shape[0] else (lengths[1] - lengths[0]) / _TRIAL_SAMPLES
    if (
        not math.isclose(simple := Fraction(slope).limit_denominator(8), slope, rel_tol=0.02)
        and slope > 1 / 8
    ):
        raise ServingError(
            f"The model gives {slope:.3f} samples for each, which does not show its rate. Write .parquet."
        )
    return float(simple)
