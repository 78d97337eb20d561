"""What an export did."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from keras_gated.analysis.result import Lowering
from serving.signature import Raft, Signature


@dataclass(frozen=True)
class Report:
    """The result of an export.

    Attributes:
        path: The file or folder written.
        signature: Its inputs, outputs and states, and which records may share a batch.
        routes: How each recurrent layer runs, and why.
        max_error: The largest difference from Keras in the check, relative to the output's scale, with the
            weights as they are stored.
        weights: The type that they are stored in.
        float32_error: That difference before they were rounded, which the check limits.
    """

    path: Path
    signature: Signature
    routes: tuple[Lowering, ...]
    max_error: float
    weights: str
    float32_error: float

    @property
    def delay(self) -> int:
        """In a stream, the most input steps, or samples, by which an output lags behind the input."""
        return max(tensor.delay for tensor in self.signature.outputs)

    def __str__(self) -> str:
        lines = [f"Exported {self.path}; largest difference from Keras {self.max_error:.1e}"]
        if self.weights != "float32":
            lines.append(f"weights in {self.weights}; in float32 the difference is {self.float32_error:.1e}")
        raft = self.signature.raft
        return "\n  ".join(lines + (_flow(raft) if raft else _sequences(self.signature)))


def _sequences(signature: Signature) -> list[str]:
    groups: Any = (("input", signature.inputs), ("state", signature.states), ("output", signature.outputs))
    lines = [
        f"{title} {t.name}: {t.dtype.replace('object', 'text')} {(None, *t.shape)}"
        for title, tensors in groups
        for t in tensors
    ]
    lines += [f"features of {t.name}: {', '.join(t.features)}" for t in signature.inputs if t.features]
    lines += [
        f"{len(t.classes)} classes of {t.name} have names; the label is {t.labelling}"
        for t in signature.outputs
        if t.classes
    ]
    lines += [f"{t.name} may have missing values" for t in signature.inputs if t.allow_missing]
    lines += [f"{t.name} comes whole with every push or prompt" for t in signature.inputs if t.is_whole]
    lines += signature.timing
    lines += [f"table: {signature.layout}"] if signature.layout else []
    lines += [f"layer {route}" for route in signature.routes]
    if signature.reason:
        content = "one record" if signature.batching == "single" else "equal shapes"
        lines.append(f"batches hold {content}: {signature.reason}")
    if signature.is_random:
        lines.append(
            "the model is random: it was compared with Keras on fixed noise, and its results were seen to "
            "vary; the noise itself is the runtime's, and was not compared"
        )
    return lines


def _flow(raft: Raft) -> list[str]:
    return [
        f"RAFT-{raft.size}",
        "inputs frame1, frame2: float32 (batch, height, width, 3), RGB from 0 to 255",
        "optional inputs iterations, initial_flow",
        "output flow: float32 (batch, height, width, 2), in pixels",
    ]
