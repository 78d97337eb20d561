"""The cells that docs/cells.md defines, so that its timings are of the code that it shows."""

import re

import keras
from keras import ops

import keras_gated as kg
from benchmarks.measure import ROOT

_page = (ROOT / "docs" / "cells.md").read_text()
_names = {"keras": keras, "kg": kg, "ops": ops}
exec(re.search(r"^```python\n(@[^\n]*\nclass MinGRU.*?)^```", _page, re.MULTILINE | re.DOTALL)[1], _names)
MinGRU, SLSTM = _names["MinGRU"], _names["SLSTM"]
