"""What an export did."""

from dataclasses import dataclass
from pathlib import Path

from keras_gated.export.lowering import Route
from serving.signature import Signature


@dataclass(frozen=True)
class Report:
    """The result of an export.

    Attributes:
        path: The file or folder written.
        signature: Its inputs, outputs and states, and which records may share a batch.
        routes: How each recurrent layer runs, and why.
        max_error: The largest difference from Keras in the check, relative to the output's scale.
    """

    path: Path
    signature: Signature
    routes: tuple[Route, ...]
    max_error: float

    def __str__(self) -> str:
        signature = self.signature
        lines = [f"Exported {self.path}; largest difference from Keras {self.max_error:.1e}"]
        for title, tensors in (
            ("input", signature.inputs),
            ("state", signature.states),
            ("output", signature.outputs),
        ):
            lines += [f"  {title} {t.name}: {t.dtype} {(None, *t.shape)}" for t in tensors]
        lines += [f"  features of {t.name}: {', '.join(t.features)}" for t in signature.inputs if t.features]
        lines += [f"  layer {route}" for route in self.routes]
        if signature.reason:
            content = "one record" if signature.batching == "single" else "equal shapes"
            lines.append(f"  batches hold {content}: {signature.reason}")
        return "\n".join(lines)
