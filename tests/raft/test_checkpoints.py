import sys

import numpy as np
import pytest
import safetensors.numpy

from keras_gated.raft import RAFT


def test_the_authors_layout_gives_the_same_weights_as_torchvisions(large, random_tensors, tmp_path):
    tensors = {f"module.{name}": value for name, value in random_tensors("large", layout=0).items()}
    tensors["module.cnet.norm1.num_batches_tracked"] = np.array(7)
    tensors["module.cnet.layer2.0.norm3.bias"] = tensors["module.cnet.layer2.0.downsample.1.bias"].copy()
    assert {"module.update_block.gru.convq2.bias", "module.update_block.mask.2.weight"} < tensors.keys()
    safetensors.numpy.save_file(tensors, tmp_path / "raft.safetensors")
    model = RAFT.from_checkpoint(tmp_path / "raft.safetensors")
    assert model.size == "large" and model.freeze_batch_norm
    np.testing.assert_equal(model.get_weights(), large.get_weights())


def test_every_wrong_tensor_is_named(random_tensors, tmp_path):
    tensors = random_tensors("small", layout=0)
    del tensors["fnet.conv1.bias"]
    tensors |= {"stray": np.ones(1), "cnet.conv2.bias": np.ones(3), "fnet.conv2.bias": np.full(128, np.nan)}
    np.savez(tmp_path / "raft.npz", **tensors)
    with pytest.raises(ValueError, match="RAFT-small in the authors' layout") as caught:
        RAFT.from_checkpoint(tmp_path / "raft.npz")
    assert [line.strip() for line in str(caught.value).splitlines()[1:]] == [
        "Missing (1): fnet.conv1.bias",
        "Extra (1): stray",
        "Misshapen (1): cnet.conv2.bias is (3,), not (160,)",
        "Not finite (1): fnet.conv2.bias",
    ]


@pytest.mark.parametrize(
    ("name", "message"), [("a.npz", "damaged"), ("a.safetensors", "damaged"), ("a.bin", "not a checkpoint")]
)
def test_an_unreadable_file_is_refused(tmp_path, name, message):
    (tmp_path / name).write_text("<html>Sign in to download</html>")
    with pytest.raises(ValueError, match=message):
        RAFT.from_checkpoint(tmp_path / name)


def test_a_missing_file_or_library_is_named(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match="where to get a checkpoint"):
        RAFT.from_checkpoint(tmp_path / "raft.safetensors")
    (tmp_path / "raft.safetensors").touch()
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ImportError, match=r"\.\[flow\]"):
        RAFT.from_checkpoint(tmp_path / "raft.safetensors")
