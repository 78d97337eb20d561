"""The one way out for every format: plan, convert, write, reload, check, publish."""

import contextlib
import os
from collections.abc import Iterator
from copy import replace
from pathlib import Path
from typing import Any

import keras

from keras_gated.analysis.probes import TOLERANCE, MismatchError
from keras_gated.export import verify
from keras_gated.export.diagnosis import first_difference
from keras_gated.export.flow import FlowReference
from keras_gated.export.formats import File, Format
from keras_gated.export.inference import on_cpu
from keras_gated.export.options import Options, with_thresholds
from keras_gated.export.plan import Plan, make_plan, stateful_layers
from keras_gated.export.reference import Reference
from keras_gated.export.report import Report
from keras_gated.export.runner import Runner
from keras_gated.raft import RAFT
from serving.atomic import replacing

Location = str | os.PathLike[str]


def export_sequences(model: keras.Model, path: Location, kind: Format[Plan], options: Options) -> Report:
    """Replace `path` by a checked export, or else raise and leave it as it was."""
    if not isinstance(model, keras.Model):
        raise ValueError(
            f"Expected a Keras model, not {type(model).__name__}. Open a saved one with `kg.load_model`, or "
            "put a layer in `keras.Sequential`."
        )
    with _publishing(Path(path), kind) as draft:
        plan = make_plan(model, options, kind.target)
        try:
            report = _write_and_check(plan, kind, draft)
        except MismatchError:
            if not any(lowering.operator == "RNN" for lowering in plan.analysis.lowerings):
                raise
            report = _write_and_check(make_plan(model, options, kind.target, rnn_operator=False), kind, draft)
    return replace(report, path=Path(path))


def export_flow(model: RAFT, path: Location, kind: Format[RAFT], options: Options) -> Report:
    """The same for a RAFT, whose graph is always the same and needs no plan."""
    for name in ("streaming", "features", "classes", "allow_missing", "lengths", "sample_rate"):
        if getattr(options, name):
            raise ValueError(f"RAFT takes two frames and gives their flow. Leave `{name}` out.")
    with _publishing(Path(path), kind) as draft:
        reference, file = FlowReference(model), kind.convert(model)
        file.write(draft)
        error = exact_error = reference.difference(file.reload(draft)[0], TOLERANCE["float32"])
        if options.weights != "float32":
            (file := file.rounded(options.weights)).write(draft)
            error = reference.difference(file.reload(draft)[0])
    return Report(Path(path), file.signature, (), error, options.weights, exact_error)


@contextlib.contextmanager
def _publishing(path: Path, kind: Format[Any]) -> Iterator[Path]:
    kind.require(path)
    with on_cpu(), replacing(path) as draft:
        yield draft
        kind.require(path)


def _write_and_check(plan: Plan, kind: Format[Plan], draft: Path) -> Report:
    reference, options, weights = Reference(plan), plan.options, plan.options.weights
    plan = replace(plan, signature=with_thresholds(plan.signature, options, plan.model, reference.traced))
    file = kind.convert(plan)
    try:
        exact_error, signature = verify.check(reference, _runners(file, draft))
    except verify.BatchMismatchError as mismatch:
        with contextlib.suppress(Exception):  # the mismatch is the news, whatever hinders the search
            if place := first_difference(plan, kind, mismatch.batch, mismatch.runner):
                mismatch.args = (f"{mismatch} The first to differ is {place}.",)
        raise
    error, is_float_only = exact_error, False
    if weights != "float32":
        plain, *others = _runners(file := file.rounded(weights), draft)
        error = verify.difference(reference, plain)
        is_float_only = weights == "int8" and not all(verify.agree(reference, plain, r) for r in others)
    if signature.is_random:
        random_plan = replace(plan, settings=replace(plan.settings, is_noise_fixed=False))
        file = kind.convert(random_plan).rounded(weights)
        signature = replace(signature, is_random=verify.varies(reference, _runners(file, draft)[0]))
    signature = plan.lengths.described(signature, is_stateful=bool(stateful_layers(plan.model)))
    if options.layout:
        signature = options.layout.described(signature)
    signature = file.seal(draft, signature, is_float_only=is_float_only)
    return Report(draft, signature, plan.analysis.lowerings, error, weights, exact_error)


def _runners(file: File, draft: Path) -> list[Runner]:
    file.write(draft)
    return [Runner(reloaded, file.signature) for reloaded in file.reload(draft)]
