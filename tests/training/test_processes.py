"""Runs that are killed or distributed, against one unbroken process."""

import json
import os
import signal
import socket
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_gated as kg
from tests.registry import assert_close, normal, randomized
from tests.training import runs


def start(*arguments, **variables):
    return subprocess.Popen(
        [sys.executable, "-m", "tests.training.runs", *arguments], env=os.environ | variables
    )


def finish(processes):
    try:
        return [process.wait(timeout=200) for process in processes]
    finally:
        for process in processes:
            process.kill()


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    path = tmp_path / "run.npz"
    assert finish([start("killed", path)]) == [-signal.SIGKILL]
    resumed = runs.train(0.3, [runs.scheduler()], checkpoint=path)
    assert_close(resumed, runs.train(0.3, [runs.scheduler()]), 1e-6)
    with pytest.raises(ValueError, match="different seed"):
        runs.train(0.3, checkpoint=path, seed=5)


def test_a_shuffled_dataset_resumes_in_order(tmp_path):
    def train(*stops):
        for epochs in stops:
            data = (
                tf.data.Dataset.from_tensor_slices((normal(8, 5, 3), normal(8, 4)))
                .shuffle(8, seed=1)
                .batch(2)
            )
            model = randomized(keras.Sequential([keras.Input((5, 3)), kg.GRU(4)]))
            kg.Trainer(model, loss="mse").fit(
                data, epochs=epochs, checkpoint=tmp_path / f"{len(stops)}.npz", verbose=0
            )
        return model.get_weights()

    assert_close(train(2, 3), train(3), 1e-7)


def test_other_files_are_not_taken_for_checkpoints(tmp_path):
    (tmp_path / "notes.txt").write_text("keep me")
    with pytest.raises(ValueError, match="not a checkpoint"):
        runs.train(checkpoint=tmp_path / "notes.txt")
    assert (tmp_path / "notes.txt").read_text() == "keep me"
    np.savez(tmp_path / "new.npz", header=json.dumps({"format": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        runs.train(checkpoint=tmp_path / "new.npz")


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


@pytest.mark.parametrize("mode", ["mirrored", "workers"])
def test_distributed_training_equals_one_process(mode, tmp_path):
    cluster = {"worker": [free_address(), free_address()]}
    configs = [json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}}) for i in range(2)]
    settings = [{}] if mode == "mirrored" else [{"TF_CONFIG": config} for config in configs]
    processes = [start(mode, tmp_path / f"{i}.npz", **variables) for i, variables in enumerate(settings)]
    assert finish(processes) == [0] * len(settings)
    weights, history = runs.train()
    for index in range(len(settings)):
        with np.load(tmp_path / f"{index}.npz") as found:
            assert_close(
                list(found.values()), [*weights, *(np.array(history[name]) for name in sorted(history))], 1e-4
            )
