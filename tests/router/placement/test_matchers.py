"""How the matchers score, and how they are opened."""

import math
import subprocess
import sys
from random import Random

import pytest
import yaml

from agent_reach import AgentReachError
from agent_reach.testing import Cluster
from agent_reach_hosting.settings.placement import IntentSettings
from agent_reach_router.placement.intent.encoder import Encoder
from agent_reach_router.placement.intent.index import Index
from agent_reach_router.placement.intent.lexical import Lexical
from agent_reach_router.placement.intent.sparse import Matrix
from agent_reach_router.placement.member import Profile
from benchmarks.processes import Deployment
from tests.hosting.wire import register, route, send, skill
from tests.router.placement import samples

ENGLISH = [Profile(name, text, (), ()) for name, text in samples.ENGLISH.items()]


@pytest.mark.parametrize(
    ("said", "asked"),
    [
        ("Straße", "STRASSE"),
        ("café", "cafe\u0301"),
        ("API", "ＡＰＩ"),
        ("don't", "don’t"),
        ("查询PDF文件", "查询 pdf 文件。"),
    ],
)
def test_spellings_of_one_text_score_alike(said, asked):
    lexical = Lexical()
    lexical.fit([[said], ["other"]])
    assert lexical.scores(asked).values == pytest.approx(lexical.scores(said).values)
    assert lexical.scores(asked).values[0] > 0.9


@pytest.mark.parametrize("count", [1, 2, 300])
def test_packed_products_agree_with_plain_ones(count):
    random = Random(count)

    def unit_vector():
        """A few features are in most vectors, and most are in a few."""
        drawn = {str(int(random.paretovariate(0.5))): random.random() for _ in range(9)}
        return {key: value / math.hypot(*drawn.values()) for key, value in drawn.items()}

    rows = [{"1": 1.0}, *(unit_vector() for _ in range(count - 1))]
    matrix = Matrix(rows)
    for asked in ({}, *rows[:30], unit_vector()):
        plain = [sum(row.get(key, 0) * value for key, value in asked.items()) for row in rows]
        assert matrix.dot(asked) == pytest.approx(plain, abs=0.001)


def test_vowel_signs_belong_to_their_words():
    lexical = Lexical()
    lexical.fit([["किताब"], ["कुतुब"]])
    assert lexical.scores("किताब").values[1] == 0


async def test_a_change_of_skills_embeds_only_the_new_texts(model, monkeypatch):
    settings, encoded, encode = IntentSettings(matcher="embedding", model=model), [], Encoder.encode
    index = Index(settings)
    await index.rank("rain", frozenset(ENGLISH[1:]), settings)
    monkeypatch.setattr(Encoder, "encode", lambda *args: encoded.append(args[1]) or encode(*args))
    for text in ("sun", "snow"):
        await index.rank(text, frozenset(ENGLISH), settings)
    assert sorted(encoded) == sorted([ENGLISH[0].skill_id, ENGLISH[0].description, "sun", "snow"])


def test_a_reload_changes_the_matcher_and_a_bad_model_fails_only_intents(model, tmp_path):
    def reload(**intent):
        settings = yaml.safe_load(site.router.config_path.read_text())
        settings["router"]["intent"] = intent
        site.router.config_path.write_text(yaml.safe_dump(settings))
        assert send(site.router_url, "POST", "/v1/admin/reload").status == 200

    task = {"intent": "is it going to rain?"}
    with Deployment() as site:
        register(site, "a", *(skill(k, description=v) for k, v in samples.ENGLISH.items()))
        assert route(site, **task)["skill_id"] != "weather"
        reload(matcher="embedding", model=str(tmp_path))
        record = send(site.router_url, "POST", "/v1/tasks", task).json
        assert (record["state"], record["error"]["code"]) == ("failed", "matcher_failed")
        assert route(site, tags=["weather"])["state"] == "routed"
        reload(matcher="embedding")
        decision = route(site, **task)
    assert (decision["skill_id"], decision["matched_by"]) == ("weather", "embedding")


def test_a_folder_without_a_model_stops_the_start(tmp_path):
    settings = {"router": {"intent": {"matcher": "embedding", "model": str(tmp_path)}}}
    with pytest.raises(AgentReachError, match=r"router\.intent\.model.*no tokenizer\.json"):
        Cluster(settings).__enter__()


WITHOUT_NUMPY = """
import sys
sys.modules["numpy"] = None
from agent_reach import Task
from agent_reach.testing import Cluster
with Cluster() as cluster:
    cluster.agent().skill("say_hello")(lambda: "hello")
    print(cluster.client().submit_task(Task(intent="say hello")).output)
Cluster({"router": {"intent": {"matcher": "embedding"}}}).__enter__()
"""


def test_lexical_needs_no_extra_and_embedding_names_its_own():
    done = subprocess.run([sys.executable, "-c", WITHOUT_NUMPY], capture_output=True, text=True)
    assert done.stdout == "hello\n"
    assert "pip install '.[semantic]'" in done.stderr
