"""Files that PyTorch writes, in both of its formats, are read without it."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

from keras_gated.raft import checkpoints

TORCH = Path(__file__).parents[2] / ".peers" / "torch" / "bin" / "python"
WRITE = """
import numpy, torch

class Code:
    def __reduce__(self):
        return open, ("ran", "w")

x = torch.randn(4, 5, 6)
state = torch.nn.BatchNorm2d(3).state_dict()
state |= {"whole": x, "view": x[1:, ::2].permute(2, 0, 1), "learned": torch.nn.Parameter(x[2, 3])}
state |= {str(kind): x.to(kind) for kind in (torch.float16, torch.bfloat16, torch.float64)}
numpy.savez("expected", **{name: tensor.detach().float().numpy() for name, tensor in state.items()})
for name, is_zip in (("new", True), ("old", False)):
    torch.save(state, f"{name}.pth", _use_new_zipfile_serialization=is_zip)
    torch.save({"weight": Code()}, f"{name}-code.pth", _use_new_zipfile_serialization=is_zip)
"""


@pytest.mark.skipif(not TORCH.exists(), reason="needs PyTorch: run `make .peers/torch/installed`")
def test_tensors_are_read_and_no_code_runs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    subprocess.run([TORCH, "-c", WRITE], check=True)
    for name in ("new", "old"):
        np.testing.assert_equal(checkpoints.read(f"{name}.pth"), checkpoints.read("expected.npz"))
        Path("cut.pth").write_bytes(Path(f"{name}.pth").read_bytes()[:-3])
        for bad in (f"{name}-code.pth", "cut.pth"):
            with pytest.raises(ValueError, match="damaged, or holds something other than named tensors"):
                checkpoints.read(bad)
    assert not Path("ran").exists()
