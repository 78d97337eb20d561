"""An exported file, its onnxruntime sessions and the threads that call them."""

import hashlib
import os
import re
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TypeVar

import onnxruntime

from serving.cores import usable_cores
from serving.errors import ModelError, ServingError
from serving.signature import Signature

T = TypeVar("T")


def raise_if_out_of_memory(error: Exception) -> None:
    """Raise MemoryError if that is what an error of onnxruntime means. It has no type for it."""
    words = r"bad.alloc|(failed to|cannot) allocate|out of memory|available memory|pthread_create"
    if isinstance(error, MemoryError) or re.search(words, str(error), re.IGNORECASE):
        raise MemoryError("onnxruntime could not get what the model needs") from error


class Model:
    """A loaded export.

    A recurrent step is too small to share well among threads, so many batches run fastest as
    concurrent one-thread calls (`narrow`), while a call that runs alone gets every thread (`wide`).
    """

    def __init__(
        self, path: str | os.PathLike[str], threads: int | None = None, content: bytes | None = None
    ) -> None:
        if threads is not None and threads < 1:
            raise ServingError(f"threads must be 1 or more, not {threads}.")
        self.path = Path(path)
        self.threads = threads or usable_cores()
        self._helpers = ThreadPoolExecutor(self.threads, thread_name_prefix="serving")
        try:
            # Kept so that both sessions hold the same model even if the file is replaced.
            self.content = content or self.path.read_bytes()
            self.narrow = self._open(1)
            self.signature = Signature.from_metadata(self.narrow.get_modelmeta().custom_metadata_map)
            self._check_names()
        except OSError as error:
            raise ModelError(f"Cannot load {path}: {error.strerror}. Give an exported .onnx file.") from error
        except ValueError as error:
            raise ModelError(f"Cannot load {path}: {error}") from error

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
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4  # failures reach the caller as exceptions
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(self.path.resolve().parent)
        )
        try:
            return onnxruntime.InferenceSession(
                self.content, options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise_if_out_of_memory(error)
            raise ModelError(
                f"it is damaged or not an ONNX file ({str(error).strip()}). "
                "Export the model again with `keras-gated export`."
            ) from error

    def _check_names(self) -> None:
        session, signature = self.narrow, self.signature
        present = [*session.get_inputs(), *session.get_overridable_initializers(), *session.get_outputs()]
        named = {t.name for t in signature.inputs + signature.outputs}
        named |= {t.lengths for t in signature.inputs if t.lengths}
        named |= {name for name in (signature.flush, *(t.counts for t in signature.outputs)) if name}
        named |= {name for state in signature.states for name in (state.name, state.output)}
        if missing := named - {node.name for node in present}:
            raise ModelError(
                f"its signature names {sorted(missing)}, which its graph lacks. Export the model again."
            )
