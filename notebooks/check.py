"""Executes each notebook at a reduced size: `make notebooks`."""

import os
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient


@pytest.mark.parametrize("path", sorted(Path(__file__).parent.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs_and_draws(path, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_GATED_QUICK", "1")
    monkeypatch.delenv("MPLBACKEND", raising=False)  # so that plots are drawn inline
    if "raft" in path.stem:
        checkpoint = Path(os.environ.get("KERAS_GATED_DATA", ""), "raft", "raft-small.npz")
        if not checkpoint.exists():
            pytest.skip("needs the authors' small checkpoint under KERAS_GATED_DATA; see docs/raft.md")
        monkeypatch.setenv("RAFT_CHECKPOINT", str(checkpoint.resolve()))
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert any("image/png" in o.get("data", {}) for cell in notebook.cells for o in cell.get("outputs", ()))
