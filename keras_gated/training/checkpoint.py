"""Everything that a run needs to go on as if it had never stopped, in one .npz file."""

import json
import zipfile
from collections.abc import Sequence
from copy import replace
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_gated.compat import private
from keras_gated.training.step import Means
from serving.atomic import replacing
from serving.errors import newer_format

FORMAT = 2  # adds a position in the data that the epoch and the batch do not imply
# What Keras's EarlyStopping, ReduceLROnPlateau and ModelCheckpoint remember between epochs.
_CALLBACK_STATE = ("best", "best_epoch", "wait", "cooldown_counter", "stopped_epoch")


@dataclass
class Progress:
    """Where a run stands: the next batch to train, and what has been logged."""

    epoch: int = 0
    batch: int = 0
    stopped: bool = False
    history: dict[str, list[Any]] = field(default_factory=dict)
    position: tuple[int, int] = (0, 0)  # the pass over the data, and the batches taken from it


class Checkpoint:
    """One run's file.

    Args:
        path: The file.
        model: The compiled model, with its optimizer and metrics built.
        means: The trainer's own metrics.
        callbacks: The user's callbacks.
        settings: What fixes the order of the data. A file with other settings is refused.
        endless_steps: For a dataset that never ends, the batches of an epoch.
    """

    def __init__(
        self,
        path: Path,
        model: keras.Model,
        means: Means,
        callbacks: Sequence[Any],
        settings: dict[str, Any],
        endless_steps: int = 0,
    ) -> None:
        self.path, self.model, self.callbacks, self.settings = path, model, callbacks, settings
        self._added, self._endless_steps = means.added, endless_steps
        stateful = [layer for layer in private.all_layers(model) if isinstance(layer, keras.layers.RNN)]
        self.variables = {
            "model": model.weights,
            "random": [v for v in model.variables if v.name == "seed_generator_state"],
            "optimizer": model.optimizer.variables,
            "metrics": [v for metric in (*model.metrics, means.norm) for v in metric.variables],
            "states": [v for layer in stateful for v in keras.tree.flatten(layer.states or [])],
        }

    def save(self, progress: Progress) -> None:
        """Replace the file. Every worker must call this, and the first one writes."""
        arrays = {
            f"{kind}/{i}": v.numpy() for kind, group in self.variables.items() for i, v in enumerate(group)
        }
        for index, callback in enumerate(self.callbacks):
            arrays |= {
                f"best/{index}/{i}": w for i, w in enumerate(getattr(callback, "best_weights", None) or [])
            }
        memory = [
            {k: getattr(c, k) for k in _CALLBACK_STATE if np.isscalar(getattr(c, k, None))}
            for c in self.callbacks
        ]
        header = {
            "format": 1 if progress.position == self._implied(progress) else FORMAT,
            "settings": self.settings,
            "progress": {name: value for name, value in asdict(progress).items() if name != "position"},
            "position": progress.position,
            "added": [v.numpy() for v in self._added.variables],
            "callbacks": memory,
        }
        strategy = self.model.distribute_strategy
        if strategy.cluster_resolver is None or strategy.extended.should_checkpoint:
            with replacing(self.path) as draft, draft.open("wb") as file:
                np.savez(file, header=json.dumps(header, default=lambda x: x.tolist()), **arrays)

    def load(self) -> Progress:
        """Restore the run, if the file exists. Nothing is changed if it does not fit."""
        if not self.path.exists():
            return Progress()
        try:
            with np.load(self.path) as file:
                arrays = dict(file)
            header = json.loads(arrays["header"].item())
        except (OSError, ValueError, KeyError, EOFError, TypeError, zipfile.BadZipFile) as error:
            raise ValueError(
                f"{self.path} is not a checkpoint, or is damaged. Choose another path."
            ) from error
        if header["format"] > FORMAT:
            raise newer_format(self.path, header["format"], FORMAT)

        def stored(prefix: str) -> list[np.ndarray]:
            return [
                arrays[f"{prefix}/{i}"] for i in range(sum(name.startswith(f"{prefix}/") for name in arrays))
            ]

        changed = [name for name, value in self.settings.items() if header["settings"].get(name) != value]
        changed += [
            k
            for k, group in self.variables.items()
            if [a.shape for a in stored(k)] != [v.shape for v in group]
        ]
        if changed:
            raise ValueError(
                f"{self.path} is from a run with different {', '.join(changed)}. Restore them to resume, or "
                "choose another path to start afresh."
            )
        for kind, group in self.variables.items():
            for variable, value in zip(group, stored(kind), strict=True):
                variable.assign(value)
        for layer in private.all_layers(self.model):
            if getattr(layer, "started", None) is not None:
                layer.started.assign(any(np.any(state) for state in keras.tree.flatten(layer.states)))
        for index, (callback, memory) in enumerate(zip(self.callbacks, header["callbacks"], strict=False)):
            vars(callback).update(memory)
            if best := stored(f"best/{index}"):
                callback.best_weights = best
        for variable, value in zip(self._added.variables, header.get("added", ()), strict=False):
            variable.assign(value)
        progress = Progress(**header["progress"])
        return replace(progress, position=tuple(header.get("position", self._implied(progress))))

    def _implied(self, progress: Progress) -> tuple[int, int]:
        if self._endless_steps:
            return 0, progress.epoch * self._endless_steps + progress.batch
        return progress.epoch, progress.batch
