# %% [markdown]
# # RAFT: a ConvGRU that refines optical flow
#
# RAFT (Teed and Deng 2020) starts from zero flow and lets a ConvGRU correct it, again and again. At each
# iteration the GRU reads three things:
#
# - the **flow** so far;
# - the **correlation**: how well each place in frame 1 matches the places in frame 2 near where it is sent;
# - the **context**: what frame 1 looks like there.
#
# **You need trained weights.** `download_models.sh` in github.com/princeton-vl/RAFT fetches the authors'
# `raft-small.pth` and `raft-things.pth`; torchvision's `Raft_Small_Weights` and `Raft_Large_Weights` work
# too. A `.pth` file needs `pip install "keras-gated[torch]"`. Set `RAFT_CHECKPOINT` to its path.

# %%
import os
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

import keras_gated as kg
import serving
from keras_gated.raft import moving_textures
from serving.flow.formats import to_colours
from serving.flow.frames import to_rgb

CHECKPOINT = os.environ.get("RAFT_CHECKPOINT", "raft-small.pth")
IMAGES = ()  # or the paths of two frames of your own
QUICK = bool(os.environ.get("KERAS_GATED_QUICK"))

model = kg.RAFT.from_checkpoint(CHECKPOINT)
if IMAGES:
    frames, truth = [to_rgb(path)[None] for path in IMAGES], None
else:
    frames, truth = moving_textures(1, (128, 192) if QUICK else (320, 448), speed=8 if QUICK else 16, discs=4)

# %% [markdown]
# ## The flow sharpens
#
# Hue is direction, and strength of colour is speed. Without the truth, we compare with a long run.

# %%
flows = model(frames, iterations=12, every_iteration=True).numpy()[0]
target = model(frames, iterations=32).numpy()[0] if truth is None else truth[0]
longest = np.linalg.norm(target, axis=-1).max()


def show(pictures):
    """Draw frames and flows in rows of four, all flows on one scale."""
    rows = len(pictures) // 4
    _, axes = plt.subplots(rows, 4, figsize=(12, 2.5 * rows), layout="constrained")
    for axis, (title, x) in zip(axes.flat, pictures.items(), strict=True):
        axis.imshow(to_colours(x, longest) if x.shape[-1] == 2 else x.astype(np.uint8))
        axis.set(title=title, xticks=[], yticks=[])
    plt.show()


given = {"frame 1": frames[0][0], "frame 2": frames[1][0], "target": target}
show(given | {f"iteration {n}": flows[n - 1] for n in (1, 2, 3, 6, 12)})

# %% [markdown]
# ## What each input contributes
#
# `without` feeds the GRU zeros in place of one input. The network was trained with all three, so this shows
# what it relies on, not how well one could do without.

# %%
runs = {"all three": flows}
for name in ("flow", "correlation", "context"):
    runs[f"no {name}"] = model(frames, iterations=12, every_iteration=True, without=name).numpy()[0]
show({name: run[-1] for name, run in runs.items()})

_, axis = plt.subplots(figsize=(6, 3.5), layout="constrained")
for name, run in runs.items():
    axis.semilogy(range(1, 13), np.linalg.norm(run - target, axis=-1).mean((1, 2)), marker=".", label=name)
axis.set(xlabel="iteration", ylabel="mean distance from the target, px")
axis.legend()
plt.show()

# %% [markdown]
# Correlation is the only input that knows of frame 2, so without it the flow is a guess. Without its own flow
# the GRU still matches, but cannot tell whether neighbours agree, and the field turns ragged. Context matters
# least on these frames: the GRU's first state also comes from frame 1.
#
# ## Export and serve
#
# One ONNX file takes any frame size and any number of iterations, and runs without TensorFlow.

# %%
with tempfile.TemporaryDirectory() as folder:
    report = kg.export_onnx(model, Path(folder, "raft.onnx"))
    estimator = serving.FlowEstimator(report.path)
served = estimator.estimate(frames[0][0], frames[1][0], iterations=12)
print(f"Mean difference from Keras: {np.abs(served - flows[-1]).mean():.1e} px")
