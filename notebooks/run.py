"""Runs notebooks at full size and stores their outputs: `python notebooks/run.py notebooks/*.ipynb`."""

import os
import sys
import tempfile

import nbformat
from nbclient import NotebookClient

for path in sys.argv[1:]:
    notebook = nbformat.read(path, as_version=4)
    os.environ.pop("MPLBACKEND", None)  # so that plots are drawn inline
    with tempfile.TemporaryDirectory() as folder:
        NotebookClient(notebook, record_timing=False, resources={"metadata": {"path": folder}}).execute()
    for cell in notebook.cells:
        if cell.cell_type == "code":  # TensorFlow's log says nothing about the notebook
            cell.outputs = [output for output in cell.outputs if output.get("name") != "stderr"]
    nbformat.write(notebook, path)
