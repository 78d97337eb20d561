import pytest

from tests.serving import models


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
clocks = export_fixture("clocks")
video = export_fixture("video")
