"""Follows each page in an empty folder, running its Python and shell examples in order: `make docs`."""

import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pytest
from matplotlib import pyplot

from benchmarks.serve.servers import free_port
from docs import reference
from keras_gated.raft import moving_textures
from serving.flow.formats import write_flow

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# `make installs` tries the installs, and the benchmarks and published results take an hour.
ELSEWHERE = re.compile(r"pip install|^make |-m benchmarks")
# Less training.
SMALLER = {"raft": {"(400,": "(4,", "(32,": "(2,", "epochs=5": "epochs=1"}}


def examples(page):
    text = page.read_text()
    for port in (8000, 8786):
        text = re.sub(rf"(--port |127\.0\.0\.1:){port}", rf"\g<1>{free_port()}", text)
    for old, new in SMALLER.get(page.stem, {}).items():
        text = text.replace(old, new)
    return re.findall(r"^```(python|sh)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)


def provide_flow_files():
    """What the page on RAFT asks its reader to bring."""
    checkpoint = Path(os.environ.get("KERAS_GATED_DATA", ""), "raft/raft-small.pth")
    if not checkpoint.exists():
        pytest.skip("needs the authors' small checkpoint under KERAS_GATED_DATA; see docs/raft.md")
    Path("raft-small.pth").symlink_to(checkpoint)
    Path("frames").mkdir(), Path("truth").mkdir()
    frames, flow = moving_textures(1, (64, 64))
    video = cv2.VideoWriter("clip.mp4", cv2.VideoWriter_fourcc(*"mp4v"), 10, (64, 64))
    for number, (frame,) in enumerate(frames, 1):
        video.write(frame.astype(np.uint8))
        for name in (f"frame{number}.png", f"frames/{number}.png"):
            cv2.imwrite(name, frame.astype(np.uint8))
    video.release()
    for name in ("true.flo", "truth/1.flo"):
        write_flow(name, flow[0])


def provide_corpus(page):
    """What the guides on audio and tagging ask their reader to bring."""
    name = {"guide-audio": "spoken_digits", "guide-tagging": "ewt"}[page]
    folder = Path(os.environ.get("KERAS_GATED_DATA", ""), "sequences", name)
    if not folder.exists():
        pytest.skip(f"needs sequences/{name} under KERAS_GATED_DATA; see docs/{page}.md")
    for file in folder.iterdir():
        if ".tar" in file.suffixes:
            shutil.unpack_archive(file, filter="data")
        else:
            Path(file.name).symlink_to(file)


def shell(code, cleanup):
    for line in code.replace("\\\n", "").splitlines():
        if line.endswith("&"):
            process = cleanup.enter_context(subprocess.Popen(line[:-1], shell=True, start_new_session=True))
            cleanup.callback(os.killpg, process.pid, signal.SIGKILL)
        elif not ELSEWHERE.search(line):
            subprocess.run(line, shell=True, check=True, timeout=300)


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    if page.stem == "raft":
        provide_flow_files()
    elif page.stem in ("guide-audio", "guide-tagging"):
        provide_corpus(page.stem)
    Path("beijing_pm25.csv").symlink_to(ROOT / "docs" / "beijing_pm25.csv")
    names = {"__name__": "example"}
    with ExitStack() as cleanup:
        cleanup.callback(pyplot.close, "all")
        for language, code in examples(page):
            if language == "sh":
                shell(code, cleanup)
            else:
                exec(compile(code, page.name, "exec"), names)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            path = page.parent / target if target else page
            assert path.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
                slugs = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
                assert anchor in slugs, f"{page.name} links to {target}#{anchor}"


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), "Run `make api`."
