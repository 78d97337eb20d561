"""Writes api.md from the docstrings: `make api`."""

import functools
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras_gated as kg
import keras_gated.raft
import serving
from keras_gated.export.report import Report
from serving.flow import formats, scores
from serving.runtime.tasks import Task

PAGE = Path(__file__).with_name("api.md")
SECTIONS = {
    "kg": {name: getattr(kg, name) for name in sorted(kg.__all__, key=str.lower)} | {"Report": Report},
    "keras_gated.raft": {name: getattr(kg.raft, name) for name in kg.raft.__all__ if name != "RAFT"},
    "serving": {name: getattr(serving, name) for name in serving.__all__},
    "serving.flow": {
        **{f"formats.{name}": getattr(formats, name) for name in ("read_flow", "write_flow", "to_colours")},
        "scores.Scores": scores.Scores,
    },
}
# A layer's other methods serve Keras and the loop.
LAYER_METHODS = {"Cell": ("step", "call", "project_constant"), "RAFT": ("from_checkpoint", "call")}


def signature(name: str, function: Any) -> str:
    """The call with its defaults, but without types."""
    given = inspect.signature(function).parameters.values()
    parameters = [p.replace(annotation=p.empty) for p in given if p.name != "self"]
    lines = textwrap.wrap(f"{name}{inspect.Signature(parameters)}", 108, subsequent_indent="    ")
    return "\n".join(["```text", *lines, "```"])


def markdown(docstring: str) -> str:
    """Turn each section, such as "Args:", into a list."""

    def section(match: re.Match[str]) -> str:
        body = re.sub(r"\n {8,}", " ", match[2])
        if match[1] in ("Returns", "Yields"):
            return f"{match[1]}: {' '.join(body.split())}"
        if match[1] == "Example":
            return f"```pycon{textwrap.dedent(match[2])}\n```"
        title = "Arguments" if match[1] == "Args" else match[1]
        return f"{title}:\n" + re.sub(r"\n    ([^:]+):", r"\n- `\1`:", body)

    return re.sub(
        r"^(Args|Attributes|Example|Raises|Shapes|Returns|Yields):((?:\n    .*)+)",
        section,
        docstring,
        flags=re.M,
    )


def entries(name: str, item: Any, level: int = 3) -> Iterator[str]:
    yield f"{'#' * level} {name}"
    if inspect.isfunction(item) or inspect.ismethod(item):
        yield signature(name.rpartition(".")[2], item)
    elif inspect.isclass(item) and not issubclass(item, Exception):
        constructors = (vars(c)["__init__"] for c in item.__mro__ if "__init__" in vars(c))
        yield signature(name.rpartition(".")[2], functools.partial(next(constructors), None))
    yield markdown(inspect.getdoc(item))
    if inspect.ismodule(item):
        members = [k for k, v in vars(item).items() if getattr(v, "__module__", "") == item.__name__]
    elif inspect.isclass(item) and (hasattr(item, "get_config") or issubclass(item, Task)):
        members = list(LAYER_METHODS.get(item.__name__, ()))
    else:
        members = list(vars(item)) if inspect.isclass(item) else []
    for member in members:
        value = getattr(item, member)
        if (
            inspect.getdoc(value)
            and not member.startswith("_")
            and (inspect.isroutine(value) or isinstance(value, property))
        ):
            yield from entries(f"{name}.{member}", value, level + 1)


def page() -> str:
    parts = ["# API reference", "`make api` writes this page from the docstrings. `kg` is `keras_gated`."]
    for title, items in SECTIONS.items():
        parts += [f"## {title}", *(part for name, item in items.items() for part in entries(name, item))]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
