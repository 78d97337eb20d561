"""Models and exports, made once. The tests share one xdist worker so that they share these too."""

import os
from pathlib import Path

import numpy as np
import pytest

import keras_gated as kg
from benchmarks.measure import ROOT
from keras_gated.raft import RAFT, checkpoints
from serving.flow.estimator import FlowEstimator

HERE = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if HERE in item.path.parents:
            item.add_marker(pytest.mark.xdist_group("raft"))


@pytest.fixture(scope="session")
def data():
    if "KERAS_GATED_DATA" not in os.environ:
        pytest.skip(
            "Set KERAS_GATED_DATA to a folder with raft/ (the checkpoint and outputs of princeton-vl/RAFT) "
            "and flow/ (Middlebury, MPI Sintel and KITTI 2015)."
        )
    return Path(os.environ["KERAS_GATED_DATA"])


@pytest.fixture(scope="session")
def peer_python():
    if not (ROOT / ".peers/torchvision/installed").exists():
        pytest.skip("Run `make .peers/torchvision/installed`.")
    return ROOT / ".peers/torchvision/bin/python"


@pytest.fixture(scope="session")
def random_tensors():
    """Return a function that makes a checkpoint's tensors, all random. Layout 0 is the authors'."""

    def make(size, layout):
        random, tensors = np.random.default_rng(0), {}
        for assignment in checkpoints.assignments(RAFT(size)):
            for name in (pair[layout] for pair in assignment.names):
                if len(assignment.shape) > 1:
                    values = random.normal(0, np.prod(assignment.shape[1:]) ** -0.5, assignment.shape)
                else:
                    values = random.normal(name.endswith(("weight", "running_var")), 0.15, assignment.shape)
                tensors[name] = values.astype(np.float32)
        return tensors

    return make


@pytest.fixture(scope="session")
def checkpoint(random_tensors, tmp_path_factory):
    """A file for each size: random, except for the authors' RAFT-small where it is at hand."""
    folder = tmp_path_factory.mktemp("checkpoints")
    paths = {size: folder / f"{size}.npz" for size in ("small", "large")}
    for size, path in paths.items():
        np.savez(path, **random_tensors(size, layout=1))
    if "KERAS_GATED_DATA" in os.environ:
        paths["small"] = Path(os.environ["KERAS_GATED_DATA"], "raft/raft-small.npz")
    return paths


@pytest.fixture(scope="session")
def small(checkpoint):
    return RAFT.from_checkpoint(checkpoint["small"])


@pytest.fixture(scope="session")
def large(checkpoint):
    return RAFT.from_checkpoint(checkpoint["large"], iterations=2)


@pytest.fixture(scope="session")
def small_export(small, tmp_path_factory):
    return kg.export_onnx(small, tmp_path_factory.mktemp("exports") / "small.onnx")


@pytest.fixture(scope="session")
def estimator(small_export):
    return FlowEstimator(small_export.path)
