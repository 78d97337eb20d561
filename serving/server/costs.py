"""How long work takes, in seconds, to the nearest order of magnitude.

These only choose the queue in which a job waits, and whether it leaves the event loop. No result depends on
them. The model's own cost is measured as it loads.
"""

COPIED_VALUE = 1e-9
COMPUTED_VALUE = 3e-8  # a number to or from JSON, or a pixel in one of RAFT's iterations
STEP = 1e-6  # of one row, in the model or in decoding
PYTHON_ITEM = 1e-5  # a row or a string, which Python handles one at a time
