"""The `keras-gated` command.

It lies outside the package, whose import loads TensorFlow, so that it can first answer `--help` and quieten
TensorFlow's log.
"""

import argparse
import importlib
import importlib.metadata
import inspect
import os
import re
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serving.commands import exit_code, positive
from serving.names import split_names

CHECKPOINTS = (".pth", ".pt", ".npz", ".safetensors")


def _parser() -> argparse.ArgumentParser:
    def described(summary: str, example: str) -> dict[str, Any]:
        layout = argparse.RawDescriptionHelpFormatter
        return {
            "description": summary,
            "epilog": f"example:\n  keras-gated {example}",
            "formatter_class": layout,
        }

    parser = argparse.ArgumentParser(
        "keras-gated", **described("Export and try gated recurrent models.", "demo")
    )
    parser.add_argument(
        "--version", action="version", version=f"%(prog)s {importlib.metadata.version('keras-gated')}"
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    summary = "Train, export and serve a speaker classifier."
    demo = commands.add_parser("demo", help=summary, **described(summary, "demo -o demo-output"))
    demo.add_argument(
        "-o", "--output", type=Path, default=Path("demo-output"), help="the folder for its files"
    )
    demo.set_defaults(run=_demo)

    summary = "Export a saved model, checked against Keras."
    export = commands.add_parser(
        "export", help=summary, **described(summary, "export model.keras -o model.onnx")
    )
    export.add_argument(
        "model",
        type=Path,
        help="a .keras, .h5 or JSON file, a Keras 2 SavedModel, or a RAFT checkpoint",
    )
    export.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="a .onnx or .tflite file, or a folder for a SavedModel",
    )
    export.add_argument(
        "--streaming", action="store_true", default=None, help="make the states inputs and outputs"
    )
    export.add_argument(
        "--features",
        action="append",
        default=[],
        metavar="[INPUT=]A,B,C",
        help="name the features in order, so that files are read by name; once for each input",
    )
    export.add_argument(
        "--classes",
        action="append",
        default=[],
        metavar="[OUTPUT=]A,B,C",
        help="name the classes in order, so that results have labels; once for each output",
    )
    export.add_argument("--allow-missing", action="store_true", help="let NaN reach a model that fills it in")
    export.add_argument(
        "--weights", choices=["float32", "float16", "int8"], help="store the weights in this type"
    )
    export.add_argument(
        "--lengths", action="store_true", help="give the graph optional inputs of row lengths"
    )
    export.add_argument("--sample-rate", type=positive, metavar="HZ", help="that of the model's audio")
    export.add_argument("--any-length", action="store_true", help="free a length that the model declares")
    export.add_argument(
        "--threshold", type=_threshold, help='the score above which a class is a label, or "argmax"'
    )
    export.add_argument(
        "--example",
        type=Path,
        metavar="FILE",
        help="a typical batch for the check: .npy, or .npz by input name",
    )
    export.add_argument(
        "--outputs",
        action="append",
        default=[],
        metavar="LAYER",
        help="cut the model at this layer; once for each",
    )
    export.add_argument(
        "--weights-file", type=Path, metavar="FILE", help="the weights of a JSON architecture"
    )
    export.add_argument(
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module first, such as the one that registers your own cell",
    )
    export.set_defaults(run=_export)
    return parser


def _threshold(text: str) -> float | str:
    return text if text == "argmax" else float(text)


def _demo(arguments: argparse.Namespace) -> None:
    from keras_gated.demo import run

    run(arguments.output)


def _export(arguments: argparse.Namespace) -> None:
    if not arguments.model.exists():
        raise ValueError(f"There is no file {arguments.model}. Save one with `model.save('model.keras')`.")
    import keras_gated as kg

    sys.path.insert(0, os.getcwd())
    for module in arguments.modules:
        importlib.import_module(module)
    given = {name: _names(getattr(arguments, name)) for name in ("features", "classes")}
    given |= {
        name: getattr(arguments, name) for name in ("allow_missing", "weights", "lengths", "sample_rate")
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value}
    options |= {} if arguments.threshold is None else {"threshold": arguments.threshold}
    ending = arguments.output.suffix.lower()
    export: Any = {".onnx": kg.export_onnx, ".tflite": kg.export_litert}.get(ending, kg.export_saved_model)
    if others := options.keys() - inspect.signature(export).parameters.keys():
        option = min(others).replace("_", "-")
        raise ValueError(f"This kind of export does not take --{option}. Give an output that ends in .onnx.")
    if arguments.model.suffix.lower() in CHECKPOINTS:
        model = kg.RAFT.from_checkpoint(arguments.model)
    else:
        model = kg.load_model(arguments.model, weights=arguments.weights_file, outputs=arguments.outputs)
    example = arguments.example and _example(arguments.example, model)
    print(
        export(
            model,
            arguments.output,
            streaming=arguments.streaming,
            example=example,
            any_length=arguments.any_length,
            **options,
        )
    )


def _example(path: Path, model: Any) -> Any:
    """The arrays of a file, nested as the model's inputs are."""
    import keras
    import numpy as np

    from keras_gated.analysis import probes

    if path.suffix.lower() not in (".npy", ".npz"):
        raise ValueError("--example takes a batch in a .npy file, or one for each input in a .npz file.")
    if isinstance(stored := np.load(path), np.ndarray):
        stored = {"": stored}
    specs = probes.input_specs(model)
    names = sorted(specs) if isinstance(specs, dict) else [spec.name for spec in keras.tree.flatten(specs)]
    if len(names) == len(stored) == 1:
        names = list(stored)
    if set(names) - set(stored):
        raise ValueError(f"{path} must be a .npz file with a batch for each of the model's inputs, {names}.")
    return keras.tree.pack_sequence_as(specs, [stored[name] for name in names])


def _names(choices: Sequence[str]) -> list[str] | dict[str, list[str]]:
    """The values of an option that is given once for each tensor, or as one list. A name may hold "=" too."""
    pairs = [re.fullmatch(r"([\w.:/-]+)=(.+)", choice) for choice in choices]
    if pairs and all(pairs):
        return {pair[1]: split_names(pair[2]) for pair in pairs if pair}
    return [name for choice in choices for name in split_names(choice)]


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 1 for a failure, 2 for a wrong usage."""
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it announces itself at any log level
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="keras|tensorflow")
        return exit_code("keras-gated", arguments, ValueError, OSError, ImportError)
