"""A model is pooled as its makers meant, and is asked only about scripts that it knows."""

import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

from agent_reach import AgentReachError
from agent_reach_hosting.settings.placement import IntentSettings
from agent_reach_router.placement.intent.encoder import Encoder
from agent_reach_router.placement.intent.index import Index

TOKENS = [[3, 4, 0], [0, 0, 12], [0, 2, -6]]


@pytest.fixture
def model_with(model, tmp_path, monkeypatch):
    """A folder with this pooling file, whose model gives these outputs for any text."""

    def folder(pooling, **more_outputs):
        outputs = {"last_hidden_state": TOKENS, **more_outputs}
        session = SimpleNamespace(
            get_inputs=lambda: [SimpleNamespace(name="input_ids")],
            get_outputs=lambda: [SimpleNamespace(name=name) for name in outputs],
            run=lambda names, _: [np.array([outputs[name]], float) for name in names or outputs],
        )
        monkeypatch.setattr(onnxruntime, "InferenceSession", lambda *_, **__: session)
        (tmp_path / "model.onnx").touch()
        (tmp_path / "tokenizer.json").write_bytes(Path(model, "tokenizer.json").read_bytes())
        if pooling:
            (tmp_path / "1_Pooling").mkdir()
            (tmp_path / "1_Pooling/config.json").write_text(json.dumps(pooling))
        return str(tmp_path)

    return folder


@pytest.mark.parametrize(
    ("pooling", "expected"),
    [
        (None, [1 / 3, 2 / 3, 2 / 3]),
        (
            {"pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True},
            [1 / 3, 2 / 3, 2 / 3],
        ),
        ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, [0.6, 0.8, 0]),
        ({"pooling_mode": "cls", "include_prompt": True}, [0.6, 0.8, 0]),
        ({"pooling_mode_max_tokens": True}, [3 / 13, 4 / 13, 12 / 13]),
        ({"pooling_mode_lasttoken": True}, [0, 0.1**0.5, -(0.9**0.5)]),
    ],
)
def test_tokens_are_pooled_as_the_model_says(model_with, pooling, expected):
    assert Encoder(model_with(pooling)).encode("text") == pytest.approx(expected)


def test_a_model_that_pools_itself_is_left_to_it(model_with):
    folder = model_with({"pooling_mode": "weightedmean"}, sentence_embedding=[0, 5, 0])
    assert Encoder(folder).encode("text") == pytest.approx([0, 1, 0])


@pytest.mark.parametrize(
    ("pooling", "named"),
    [
        ({"pooling_mode_weightedmean_tokens": True}, "weightedmean_tokens"),
        ({"pooling_mode": ["cls", "mean"]}, "cls and mean"),
    ],
)
def test_a_pooling_that_is_not_known_stops_the_start(model_with, pooling, named):
    with pytest.raises(AgentReachError, match=f"config.json asks for '{named}' pooling"):
        Index(IntentSettings(matcher="embedding", model=model_with(pooling)))


def test_the_default_model_reads_only_latin_script(model):
    can_read = Encoder(model).can_read
    assert all(map(can_read, ["refund order 4411", "café", "what does спасибо mean in English"]))
    others = ["где посылка", "أين طردي", "मेरा पार्सल", "환불해 주세요", "ありがとう", "查询PDF文件"]
    assert not any(map(can_read, [*others, "", "42?"]))
