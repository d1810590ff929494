import asyncio
import hashlib
import re
from pathlib import Path

import pytest
from msgspec.structs import replace

from agent_reach_hosting.config import Config
from agent_reach_hosting.settings import Settings
from agent_reach_hosting.settings_file import SettingsError, load, parse
from tests.router.tasks.stage import until

ENVIRON = {"TOKEN": "s3cret\n", "PORT": "9000", "BLANK": "", "TRICKY": "a:#[b]${PORT}"}
OWN_FILE = Path(__file__).parents[2] / "server.yaml"


def read(text):
    return parse(text.encode(), "server.yaml", ENVIRON)


def test_the_projects_own_file_gives_the_defaults_and_its_example_works():
    assert load(OWN_FILE, {}) == Settings(data_dir=str(OWN_FILE.resolve().parent / ".agent-reach"))
    uncommented = re.sub(r"(?m)^# (agents:|targets:|  )", r"\1", OWN_FILE.read_text()).encode()
    environ = {"SUPPORT_TOKEN": "a", "ON_CALL_TOKEN": "b", "TICKETS_KEY": "c"}
    settings = parse(uncommented, "", environ)
    assert settings.identities["on-call"].roles == ("operator",)
    assert replace(settings, agents=(), targets=()) == Settings()


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "registry:\nrouter:\n"])
def test_a_file_that_says_nothing_gives_the_defaults(text):
    assert read(text) == Settings()


@pytest.mark.parametrize("word", ["no", "on", "012345", "1.10", "2026-01-02", "1e3", "12:30"])
def test_text_is_used_as_typed(word):
    [identity] = read(f"agents:\n- id: {word}\n  token: {word}\n  zones: [{word}]").agents
    assert (identity.id, identity.token, identity.zones) == (word, word, (word,))


def test_numbers_and_switches_are_read_as_people_mean_them():
    settings = read("registry: {ttl_sec: 010}\nagents: [{id: a, token: t, enabled: 'No'}]")
    assert (settings.registry.ttl_sec, settings.agents[0].enabled) == (10, False)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(encoding):
    content = "# 设置\r\nregistry:\r\n  region: 华东\r\n".encode(encoding)
    assert parse(content, "", {}).registry.region == "华东"


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("${TOKEN}", "s3cret"),
        ("a-${PORT}-${PORT}", "a-9000-9000"),
        ("${TRICKY}", ENVIRON["TRICKY"]),
        ("$${TOKEN}", "${TOKEN}"),
    ],
)
def test_a_variable_is_filled_in_once_and_never_read_as_yaml(typed, meant):
    assert read(f"service_token: {typed} # ${{UNSET}}").service_token == meant


def test_identities_can_share_keys_through_an_anchor():
    settings = read("agents:\n- &a {id: a, token: x, roles: operator}\n- {<<: *a, id: b, token: y}")
    assert settings.identities["b"].roles == ("operator",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\nregistry:\n  ttl: 5", "line 3: registry: unknown key 'ttl'; the nearest is 'ttl_sec'"),
        ("agnets: []", "line 1: unknown key 'agnets'; the nearest is 'agents'"),
        ("router: {}\nrouter: {}", "line 2: the key 'router' is given twice"),
        ("version: 2", "line 1: version: expected 1, not '2'"),
        ("- a", "line 1: expected `key: value` lines"),
        ("registry:\n\tttl_sec: 5", "indent with spaces, not tabs"),
        ("registry: {}\nversion:\xa01\nrouter: {}", "on line 2, a no-break space follows"),
        ("registry: {ttl_sec: 90s}", "registry.ttl_sec: expected a number, not '90s'"),
        ("registry: {ttl_sec: nan}", "registry.ttl_sec: Expected `float` > 0"),
        ("router: {max_hops: 1.5}", "router.max_hops: expected a whole number"),
        ("router:\n  listen: 8701", "line 2: router.listen: expected host:port"),
        ("router: {registry_urls: [localhost:1]}", "router.registry_urls: expected a URL"),
        ("registry: {health_weights: {load: 1}}", "must add up to 1, not 1.75"),
        ("service_token: ${UNSET}", "the environment variable UNSET is not set"),
        ("service_token: ${TOKEN", "service_token: has a `${` with no `}`"),
        ("service_token: ${BLANK}", "BLANK is empty"),
        ("service_token:", "service_token: is empty"),
        ("service_token: null", "service_token: is empty"),
        ("service_token: s3cret s3cret", "service_token: a token goes in an HTTP header"),
        ('data_dir: "a\\0b"', "data_dir: holds a character that is not text"),
        ('data_dir: "a\\ud800"', "data_dir: holds a character that is not text"),
        ("agents: [{id: a, token: ${TOKEN}}]", "put ${VAR} in quotes"),
        ("agents: [{id: a, tokens: [s3cret, '']}]", "agents[0].tokens[1]: is empty"),
        (
            f"agents: [{{id: a, token_sha256: {hashlib.sha256().hexdigest()}}}]",
            "agents[0].token_sha256: is the hash of an empty token",
        ),
        ("agents: [{id: a, token:s3cret}]", "agents[0]: a space must follow the colon in `token:`"),
        ("targets: [{headers: {X-Key:s3cret}}]", "a space must follow the colon in `X-Key:`"),
        ("targets: [{actions: {a: {params_schema: {type:object}}}}]", "the colon in `type:`"),
        ("service_token: *s3cret", "put a value that starts with * in quotes"),
        ("agents:\n- id: a\n  may_use: *\n", "put a value that starts with * in quotes"),
        ("targets:\n- redact: password, card", "line 2: targets[0].redact: put a list in [ ]"),
        ("agents:\n- id: a\n  tokens: s3cret,new", "agents[0].tokens: put a list in [ ]"),
        ("agents: [{id: a}]", "agents[0]: needs token"),
        ("agents: [{token: s3cret}]", "the key 'id' is missing"),
        ("agents: [{id: a, token: t, roles: [admin]}]", "expected agent or caller or operator"),
        ("agents:\n- id: a\n  token: t\n  may_use:", "line 4: agents[0].may_use[0]: is empty"),
        ("agents:\n- {id: a, token: x}\n- {id: a, token: y}", "line 3: agents[1]: has the same id"),
        ("service_token: s3cret\nagents: [{id: a, token: s3cret}]", "same token as service_token"),
        ("agents: &loop [{<<: *loop}, &me {<<: *me}]", "nested too deeply"),
    ],
)
def test_a_mistake_is_named_in_one_line_that_quotes_no_secret(text, message):
    with pytest.raises(SettingsError) as caught:
        read(text)
    detail = caught.value.detail
    assert detail.startswith("server.yaml")
    assert message in detail
    assert "\n" not in detail
    assert "s3cret" not in detail


def test_a_file_in_another_encoding_is_refused_with_the_cure():
    with pytest.raises(SettingsError, match="save the file as UTF-8"):
        parse("# café\n".encode("cp1252"), "", {})


@pytest.mark.parametrize(("typed", "meant"), [("d", "d"), ("~/d", "home/d"), ("~d", "~d")])
def test_the_data_dir_is_relative_to_the_file(tmp_path, monkeypatch, typed, meant):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    (tmp_path / "server.yaml").write_text(f"data_dir: {typed}")
    assert load(tmp_path / "server.yaml").data_dir == str(tmp_path / meant)


async def test_an_edit_made_while_the_service_starts_is_not_missed(tmp_path):
    path = tmp_path / "server.yaml"
    path.write_text("router: {max_hops: 1}")
    config = Config(load(path), path)
    path.write_text("router: {max_hops: 2}")

    watching = asyncio.create_task(config.keep_current())
    await until(lambda: config.current.router.max_hops == 2)
    watching.cancel()
