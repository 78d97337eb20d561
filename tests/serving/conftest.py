import pytest

from tests.serving import models
from tests.serving.tables import spill


def export_fixture(name):
    @pytest.fixture(scope="session", name=name)
    def export(tmp_path_factory):
        return getattr(models, name)(tmp_path_factory.mktemp("models") / f"{name}.onnx")

    return export


classifier = export_fixture("classifier")
tagger = export_fixture("tagger")
forecaster = export_fixture("forecaster")
language = export_fixture("language")
conditioned = export_fixture("conditioned")
time_axes = export_fixture("time_axes")
video = export_fixture("video")
fixed = export_fixture("fixed")


@pytest.fixture(scope="session")
def nameless(tmp_path_factory):
    return models.classifier(tmp_path_factory.mktemp("models") / "nameless.onnx", features=())


@pytest.fixture(params=["in memory", "on disk"])
def sorted_where(request, monkeypatch):
    """Runs a test again as if its table were too large for memory, in batches of a few rows."""
    if request.param == "on disk":
        spill(monkeypatch)
