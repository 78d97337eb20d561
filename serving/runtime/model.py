"""An exported file, its onnxruntime sessions and the threads that call them."""

import hashlib
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import onnx
import onnxruntime

from serving.cores import usable_cores
from serving.errors import ModelError, check_count
from serving.runtime import foreign, onnx_graph, session
from serving.runtime.encoder import Cut
from serving.runtime.kernel.graph import KernelGraph
from serving.runtime.session import Providers
from serving.signature import Signature, is_signed


class LoadOptions(NamedTuple):
    """How to run a file. See `Predictor`."""

    providers: Providers | None = None
    kernel: bool = True
    states: Mapping[str, str] | None = None


class Model:
    """A loaded file.

    A recurrent step is too small to share well among threads, so many batches run fastest as
    concurrent one-thread calls (`narrow`), while a call that runs alone gets every thread (`wide`).
    `is_shared` says that the process has other work, so that idle threads should not spin.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int | None = None,
        options: LoadOptions = LoadOptions(),  # noqa: B008 (a tuple)
        content: bytes | None = None,
        is_shared: bool = False,
    ) -> None:
        check_count("threads", 1 if threads is None else threads)
        if not isinstance(path, str | os.PathLike):
            raise ModelError(
                f"Expected the path of an export, not a {type(path).__name__}. Write one with "
                '`kg.export_onnx(model, "model.onnx")`.'
            )
        self.path, self.options = (
            Path(path),
            options._replace(providers=session.check_providers(options.providers)),
        )
        self.threads, self._asked_threads = threads or usable_cores(), threads
        self._is_shared = is_shared
        self._cut: Cut | None = None
        self._helpers = ThreadPoolExecutor(self.threads, thread_name_prefix="serving")
        with session.loading(path):
            # Kept so that a copy in another process holds the same model even if the file is replaced.
            self.content = content or session.read(path)
            self._load(session.parse(self.content))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process needs no file, and counts its own cores."""
        return Model, (self.path, self._asked_threads, self.options, self.content)

    def part(self, signature: Signature, cut: Cut) -> Model:
        """A model of some of this one's graph, which shares its threads and its packed weights."""
        part = object.__new__(Model)
        vars(part).update({name: x for name, x in vars(self).items() if name not in ("narrow", "wide")})
        part.signature, part._cut = signature, cut
        return part

    @cached_property
    def narrow(self) -> Any:
        """The session that runs a call on the caller's thread."""
        return self._open(1)

    @cached_property
    def wide(self) -> Any:
        """The session that spreads one call over all threads."""
        return self._open(self.threads) if self.threads > 1 else self.narrow

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the file."""
        return hashlib.sha256(self.content).hexdigest()

    def spread[T](self, work: Callable[[T], None], items: Iterable[T]) -> None:
        """Call `work` on every item, on all threads, the caller's among them."""
        queue = deque(items)

        def drain() -> None:
            try:
                while item := take():
                    work(item[0])
            finally:
                queue.clear()  # after an error or an interrupt, the other threads stop too

        def take() -> tuple[T] | None:
            with suppress(IndexError):
                return (queue.popleft(),)
            return None

        helpers = [self._helpers.submit(drain) for _ in range(min(self.threads, len(queue)) - 1)]
        drain()
        for helper in helpers:
            if not helper.cancel():
                helper.result()

    def _load(self, model: onnx.ModelProto) -> None:
        metadata, (providers, kernel, states) = session.metadata(model), self.options
        signature = (
            _allowing_for_rewrites(Signature.from_metadata(metadata), model) if is_signed(metadata) else None
        )
        if not isinstance(states, Mapping | None):
            raise ModelError(f"`states` is a dict such as {{'h0': 'hn'}}, not {states!r:.100}.")
        if signature and states:
            raise ModelError("it is an export, which knows its own states. Leave `states` out.")
        self._is_random = bool(signature and signature.is_random)
        self._axes = None if signature else foreign.discover(model, states or {})
        self.graph = KernelGraph(model, providers or (), kernel, signature.promoted if signature else ())
        self._is_raft = bool(signature and signature.raft)
        opened = self.wide if self._is_raft else self.narrow
        if self._axes:
            self.signature = self._axes.signature
        elif signature:
            self.signature = signature
            self._check_names(opened)

    def _open(self, threads: int) -> Any:
        if self._is_random:  # or every session of this process would draw the same numbers
            onnxruntime.set_seed(secrets.randbits(31))
        opened = self.graph.open(
            threads, is_shared=self._is_shared, plans_memory=not self._is_raft, cut=self._cut
        )
        return self._axes.batch_first(opened) if self._axes else opened

    def _check_names(self, opened: Any) -> None:
        signature = self.signature
        present = [*opened.get_inputs(), *opened.get_overridable_initializers(), *opened.get_outputs()]
        named = {t.name for t in signature.feeds + signature.outputs}
        named |= {t.lengths for t in signature.feeds if t.lengths}
        named |= {name for name in (signature.flush, *(t.counts for t in signature.outputs)) if name}
        named |= {name for state in signature.states for name in (state.name, state.output)}
        if missing := named - {node.name for node in present}:
            raise ModelError(
                f"its signature names {sorted(missing)}, which its graph lacks. Export the model again."
            )


def _allowing_for_rewrites(signature: Signature, model: onnx.ModelProto) -> Signature:
    """Batch less if another tool has changed the file since its check."""
    if set(signature.promoted) - {tensor.name for tensor in model.graph.initializer}:
        signature = signature.narrowed("equal", "its lengths were optimized away")
    if {tensor.name for tensor in signature.context} - {y for node in model.graph.node for y in node.output}:
        signature = replace(signature, context=())
    if any(node.op_type.startswith("DynamicQuantize") for node in onnx_graph.all_nodes(model.graph)):
        return replace(signature, batching="single", reason="its int8 scales span the batch")
    return signature
