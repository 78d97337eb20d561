"""An exported file, its onnxruntime sessions and the threads that call them."""

import dataclasses
import hashlib
import os
import secrets
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import onnxruntime

from serving.cores import usable_cores
from serving.errors import ModelError, check_count
from serving.runtime import session
from serving.runtime.session import Providers
from serving.signature import Signature

T = TypeVar("T")


class Model:
    """A loaded export.

    A recurrent step is too small to share well among threads, so many batches run fastest as
    concurrent one-thread calls (`narrow`), while a call that runs alone gets every thread (`wide`).
    `is_shared` says that the process has other work, so that idle threads should not spin.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        threads: int | None = None,
        providers: Providers | None = None,
        content: bytes | None = None,
        is_shared: bool = False,
    ) -> None:
        check_count("threads", 1 if threads is None else threads)
        if not isinstance(path, str | os.PathLike):
            raise ModelError(
                f"Expected the path of an export, not a {type(path).__name__}. Write one with "
                '`kg.export_onnx(model, "model.onnx")`.'
            )
        self.path, self.providers = Path(path), session.check_providers(providers)
        self.threads, self._asked_threads = threads or usable_cores(), threads
        self._is_shared = is_shared
        self._helpers = ThreadPoolExecutor(self.threads, thread_name_prefix="serving")
        with session.loading(path):
            # Kept so that both sessions hold the same model even if the file is replaced.
            self.content = content or self.path.read_bytes()
            self.signature = Signature.from_metadata(session.read_metadata(self.content))
            self.narrow = self._open(1)
            self._allow_for_rewrites()
            self._check_names()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process needs no file, and counts its own cores."""
        return Model, (self.path, self._asked_threads, self.providers, self.content)

    @cached_property
    def wide(self) -> onnxruntime.InferenceSession:
        """The session that spreads one call over all threads."""
        return self._open(self.threads) if self.threads > 1 else self.narrow

    @cached_property
    def fingerprint(self) -> str:
        """The SHA-256 of the file."""
        return hashlib.sha256(self.content).hexdigest()

    def spread(self, work: Callable[[T], None], items: Iterable[T]) -> None:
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

    def _open(self, threads: int) -> onnxruntime.InferenceSession:
        if self.signature.is_random:  # or every session of this process would draw the same numbers
            onnxruntime.set_seed(secrets.randbits(31))
        content = session.with_inputs(self.content, self.signature.promoted)
        return session.open_session(content, self.path, threads, self.providers, self._is_shared)

    def _allow_for_rewrites(self) -> None:
        """Batch less if another tool has changed the file since its check."""
        signature, replace = self.signature, dataclasses.replace
        if set(signature.promoted) - {value.name for value in self.narrow.get_overridable_initializers()}:
            signature = self.signature = signature.narrowed("equal", "its lengths were optimized away")
            self.narrow = self._open(1)
        if b"DynamicQuantize" in self.content:
            self.signature = replace(signature, batching="single", reason="its int8 scales span the batch")

    def _check_names(self) -> None:
        opened, signature = self.narrow, self.signature
        present = [*opened.get_inputs(), *opened.get_overridable_initializers(), *opened.get_outputs()]
        named = {t.name for t in signature.feeds + signature.outputs}
        named |= {t.lengths for t in signature.feeds if t.lengths}
        named |= {name for name in (signature.flush, *(t.counts for t in signature.outputs)) if name}
        named |= {name for state in signature.states for name in (state.name, state.output)}
        if missing := named - {node.name for node in present}:
            raise ModelError(
                f"its signature names {sorted(missing)}, which its graph lacks. Export the model again."
            )
