import os
from pathlib import Path

import pytest

from skewbox.export.hardware import gpu_identity
from skewbox.model.store.card import BUNDLED_MODEL

# No test may reach beyond loopback, even by a library's default.
os.environ.update(ORT_DISABLE_TELEMETRY="1", AWS_EC2_METADATA_DISABLED="true", PROJ_NETWORK="OFF")
# Two test processes share the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Triton reads this when it is imported.
os.environ.setdefault("TRITON_INTERPRET", "0" if gpu_identity() else "1")


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("SKEWBOX_TEST_DATA"):
        pytest.skip("needs real imagery: set SKEWBOX_TEST_DATA (see docs/architecture.md)")
    return Path(os.environ["SKEWBOX_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """The bundled model behind a real `skewbox serve`, with default settings."""
    from harness.processes import serving

    with serving(tmp_path_factory.mktemp("server")) as running:
        yield running


@pytest.fixture(scope="session")
def paper_model(tmp_path_factory):
    """The papers' architecture with both additions, narrowed so that it exports quickly."""
    from harness.models import random_model

    narrow = {"backbone": "resnet18", "channels": 16, "head_width": 32, "eupea": "full"}
    return random_model(tmp_path_factory.mktemp("paper"), "ad3i-r50", exported=True, **narrow)


@pytest.fixture(params=["bundled", "paper"])
def model(request):
    return BUNDLED_MODEL if request.param == "bundled" else request.getfixturevalue("paper_model")


@pytest.fixture(scope="session")
def painted():
    """A batcher whose runtime finds painted rectangles exactly."""
    from harness.painted import PaintRuntime
    from skewbox.service.inference.batcher import Batcher

    with Batcher(PaintRuntime()) as batcher:
        yield batcher
