"""The `keras-gated` command."""

import argparse
import importlib
import importlib.metadata
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from serving.commands import exit_code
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
        "model", type=Path, help="a .keras file, with our layers or stock ones; or a RAFT checkpoint"
    )
    export.add_argument(
        "-o", "--output", type=Path, required=True, help="a .onnx file, or a folder for a SavedModel"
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
        "--import",
        dest="modules",
        action="append",
        default=[],
        metavar="MODULE",
        help="import a module first, such as the one that registers your own cell",
    )
    export.set_defaults(run=_export)
    return parser


def _demo(arguments: argparse.Namespace) -> None:
    from keras_gated.demo import run

    run(arguments.output)


def _export(arguments: argparse.Namespace) -> None:
    if not arguments.model.is_file():
        raise ValueError(f"There is no file {arguments.model}. Save one with `model.save('model.keras')`.")
    import keras

    from keras_gated import api

    sys.path.insert(0, os.getcwd())
    for module in arguments.modules:
        importlib.import_module(module)
    if arguments.model.suffix.lower() in CHECKPOINTS:
        model = api.RAFT.from_checkpoint(arguments.model)
    else:
        try:
            model = keras.saving.load_model(arguments.model, compile=False)
        except Exception as error:  # a damaged archive raises errors of many kinds
            cause = str(error).rpartition("Exception encountered: ")[2].split("Full object config")[0].strip()
            raise ValueError(
                f"Keras cannot load {arguments.model}: {cause}\n"
                "If the model has classes of your own, name their module with --import."
            ) from error
    if arguments.output.suffix.lower() == ".onnx":
        features = _features(arguments.features)
        print(api.export_onnx(model, arguments.output, streaming=arguments.streaming, features=features))
    elif arguments.features:
        raise ValueError("Only an ONNX export stores --features. Give an output that ends in .onnx.")
    else:
        print(api.export_saved_model(model, arguments.output, streaming=arguments.streaming))


def _features(choices: Sequence[str]) -> list[str] | dict[str, list[str]] | None:
    pairs = [choice.rpartition("=")[::2] for choice in choices]
    if any(target for target, _ in pairs):
        return {target: split_names(names) for target, names in pairs}
    return [name for choice in choices for name in split_names(choice)] or None


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit code: 1 for a failure, 2 for a wrong usage."""
    arguments = _parser().parse_args(argv)
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # it announces itself at any log level
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="keras|tensorflow")
        return exit_code("keras-gated", arguments, ValueError, OSError, ImportError)
