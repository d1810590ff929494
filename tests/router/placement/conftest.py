import os
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download

from agent_reach_hosting.settings.placement import IntentSettings
from tests.router.tasks.conftest import agents, api, router, routers_journal  # noqa: F401 (fixtures)


@pytest.fixture(scope="session")
def model():
    """The default model, as a folder. Without the hub the test is skipped, except in CI."""
    try:
        hf_hub_download(IntentSettings().model, "onnx/model_quantized.onnx")
    except OSError as error:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no model: {error}")
    return str(Path(hf_hub_download(IntentSettings().model, "tokenizer.json")).parent)
