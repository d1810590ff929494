"""server.yaml as people write it who know Compose and cron."""

from datetime import UTC, datetime
from itertools import islice

import pytest

from agent_reach_hosting.settings_file import SettingsError, parse

ENVIRON = {"SET": "value", "EMPTY": "", "BOT_TOKEN": "s3cret", "MY-VAR": "odd", "LOST": "undefined"}
ENVIRON |= {"UNFILLED": "$(BOT_TOKEN)", "DB": "postgresql://db/reach", "SIGNS": "a$$b$c"}
SECRETS = [
    "agents:\n- id: bot\n  token: {}",
    "agents:\n- id: bot\n  tokens:\n  - {}",
    "service_token: {}",
    "webhooks:\n- url: http://127.0.0.1:1\n  secret: {}",
]


def read(text):
    return parse(text.encode(), "server.yaml", ENVIRON)


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("${SET:-other}", "value"),
        ("${UNSET:-http://a:1/b?c=d}", "http://a:1/b?c=d"),
        ("${EMPTY:-other}", "other"),
        ("a${EMPTY-other}", "a"),
        ("${UNSET-other}", "other"),
        ("${UNSET:-${ALSO:-${SET}}}!", "value!"),
        ("${SET:-${UNSET}}", "value"),
        ("${SET:?needed}", "value"),
        ("a${SET:+b}${EMPTY:+c}${EMPTY+d}${UNSET+e}", "abd"),
        ("${UNSET:-{x}}y", "{x}y"),
        ("${MY-VAR}", "odd"),
        ("$${SET} costs $5, /odata/$metadata", "${SET} costs $5, /odata/$metadata"),
        ("${$}SET pa${$}${$}word", "$SET pa$$word"),
        ("${UNSET:-$SET-$$x}", "value-$x"),
    ],
)
def test_variables_work_as_in_compose(typed, value):
    text = f"agents: [{{id: a}}]\njwt: {{issuer: '{typed}', audience: us, jwks_url: 'http://127.0.0.1:1'}}"
    assert read(text).jwt.issuer == value


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("${UNSET:?ask the team}", "UNSET is not set: ask the team"),
        ("${EMPTY:?}", "EMPTY is empty"),
        ("${SET/a/b}", "expected \\$\\{NAME\\}"),
        ("${{ secrets.KEY }}", "expected \\$\\{NAME\\}"),
        ("${UNSET:-${SET}", "no `}`"),
        ("$HOME/reach", "write \\$\\{HOME\\}"),
    ],
)
def test_a_variable_that_will_not_do_is_named(typed, said):
    with pytest.raises(SettingsError, match=f"line 1: data_dir: .*{said}"):
        read(f"data_dir: '{typed}'")


@pytest.mark.parametrize("place", SECRETS)
@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("$BOT_TOKEN", "${BOT_TOKEN}"),
        ("$UNSET", "${UNSET}"),
        ("$bot_token", "${NAME}"),
        ("'%BOT_TOKEN%'", "${BOT_TOKEN}"),
        ("$(BOT_TOKEN)", "${BOT_TOKEN}"),
        ("$env:BOT_TOKEN", "${BOT_TOKEN}"),
        ("os.environ/BOT_TOKEN", "${BOT_TOKEN}"),
        ("'{{BOT_TOKEN}}'", "${BOT_TOKEN}"),
        ("<your-token>", "placeholder"),
        ("!env BOT_TOKEN", "YAML tags"),
        ("!!binary czNjcmV0", "YAML tags"),
        ("bot-${EMPTY}", "EMPTY is empty"),
        ("${BOT-TOKEN}", "not set"),
        ("${UNSET:-}", "is empty"),
        ("${LOST}", "anyone could guess"),
        ("$BOT_TOKEN-prod", "${BOT_TOKEN}"),
        ("$SET$BOT_TOKEN", "${SET}"),
        ("reach-$token", "no braces"),
        ("prod$token", "no braces"),
        ("$BOT_TOKEN}", "${BOT_TOKEN}"),
        ("'{$BOT_TOKEN}'", "${BOT_TOKEN}"),
        ("${SET}$BOT_TOKEN", "${BOT_TOKEN}"),
        ("bot-%BOT_TOKEN%", "${BOT_TOKEN}"),
        ("bot-{BOT_TOKEN}", "${BOT_TOKEN}"),
        ("BOT_TOKEN", "${BOT_TOKEN}"),
        ("$(cat /run/secrets/hook)", "placeholder"),
        ("<your secret here>", "placeholder"),
        ("${UNSET:-<token>}", "placeholder"),
        ("${UNFILLED}", "UNFILLED holds a placeholder"),
        ("${UNSET:-$ALSO}", "${ALSO}, written with no braces, is not set"),
        ('${UNSET:-""}', "quotes"),
        ("whsec_${UNSET:-}", "UNSET is not set"),
        ("bot-${UNSET:+x}", "UNSET is not set"),
        ("${SET-TOKEN}", "a name with a hyphen"),
        ("Xk3pa$$word", "one dollar, as in Compose, or two; write ${$}"),
        ("$$BOT_TOKEN", "one dollar, as in Compose, or two"),
    ],
)
def test_no_mistake_makes_a_guessable_token(place, typed, said):
    with pytest.raises(SettingsError) as refusal:
        read(place.format(typed))
    assert said in refusal.value.detail


@pytest.mark.parametrize(
    ("typed", "token"),
    [
        *((each, each) for each in ("$2b$12", "x$", "50%OFF%", "a{bcd}e<fgh>i")),
        ("!!str 0123", "0123"),
        ("pa${$}${$}word", "pa$$word"),
        ("${SIGNS}", "a$$b$c"),
        ("${UNSET:-$BOT_TOKEN}", "s3cret"),
    ],
)
def test_a_password_may_hold_signs(typed, token):
    assert read(SECRETS[0].format(typed)).agents[0].token == token


def test_a_webhook_needs_a_key():
    with pytest.raises(SettingsError, match="no key after whsec_"):
        read(SECRETS[3].format("whsec_"))


@pytest.mark.parametrize(
    "url", ["https://$HOST/api", "https://$host/", "https://a/$VERSION", "https://u:pa$$w@a/"]
)
def test_a_doubtful_dollar_in_a_url_is_refused(url):
    with pytest.raises(SettingsError, match=r"base_url: .*\$\{\$\} for a plain"):
        read(f"targets:\n- id: a\n  base_url: {url}")


def test_an_optional_variable_may_give_nothing():
    settings = read(
        "router:\n  max_hops: ${UNSET:-}\n"
        "targets:\n- id: a\n  base_url: http://127.0.0.1:1\n  proxy: ${EMPTY:-}\n"
        "external_agents:\n- agent_id: a\n  mcp_command: [srv]\n  env:\n    PROXY: ${EMPTY:-}"
    )
    assert (settings.router.max_hops, settings.targets[0].proxy) == (32, None)
    assert settings.external_agents[0].env == {"PROXY": ""}


@pytest.mark.parametrize(
    ("typed", "journal"), [("${DB-sqlite}", ENVIRON["DB"]), ("${UNSET-sqlite}", "sqlite")]
)
def test_a_default_needs_no_colon(typed, journal):
    assert read(f"router:\n  journal: {typed}").router.journal == journal


def test_a_closing_document_mark_is_passed_over():
    assert read("---\nrouter:\n  max_hops: 5\n---\n").router.max_hops == 5


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("line", ["\xa0\xa0max_hops: 5", "\xa0 - id: a", "\u2003version: 1"])
def test_indentation_from_a_web_page_is_named(line, encoding):
    with pytest.raises(SettingsError, match="line 2, a no-break space is in the indentation"):
        parse(f"router:\n{line}\n".encode(encoding), "server.yaml", {})


@pytest.mark.parametrize("typed", ["!hunter2", "$hunter2"])
def test_a_refusal_does_not_show_what_may_be_a_password(typed):
    with pytest.raises(SettingsError) as refusal:
        read(SECRETS[0].format(typed))
    assert "hunter2" not in refusal.value.detail


def test_an_extension_block_holds_anchors():
    settings = read(
        "x-common: &common {timeout_ms: 7, headers: {X-Team: '${SET}'}}\n"
        "x-unused: ${UNSET}\n"
        "targets:\n- {<<: *common, id: a, base_url: 'http://127.0.0.1:1'}"
    )
    assert (settings.targets[0].timeout_ms, settings.targets[0].headers) == (7, {"X-Team": "value"})


def schedule(cron):
    return read(f"schedules:\n- {{id: s, cron: '{cron}', task: {{tags: [a]}}}}").schedules[0]


@pytest.mark.parametrize(
    ("cron", "expected"),
    [
        ("@daily", ["Sat 05 00:00", "Sun 06 00:00", "Mon 07 00:00"]),
        (" @Hourly", ["Fri 04 13:00", "Fri 04 14:00", "Fri 04 15:00"]),
        ("@weekly", ["Sun 06 00:00", "Sun 13 00:00", "Sun 20 00:00"]),
        ("@monthly", ["Fri 01 00:00", "Sat 01 00:00", "Tue 01 00:00"]),
        ("0 9 * * MON-SUN", ["Sat 05 09:00", "Sun 06 09:00", "Mon 07 09:00"]),
        ("0 9 * * saturday-sunday", ["Sat 05 09:00", "Sun 06 09:00", "Sat 12 09:00"]),
        ("0 9 * * 6-0", ["Sat 05 09:00", "Sun 06 09:00", "Sat 12 09:00"]),
        ("0 9 * * SUN-SUN", ["Sun 06 09:00", "Sun 13 09:00", "Sun 20 09:00"]),
        ("0 9 ? * MON", ["Mon 07 09:00", "Mon 14 09:00", "Mon 21 09:00"]),
        ("0 0 9 15 * ?", ["Tue 15 09:00", "Fri 15 09:00", "Sat 15 09:00"]),
        ("*/60 * * * *", ["Fri 04 13:00", "Fri 04 14:00", "Fri 04 15:00"]),
    ],
)
def test_cron_is_read_as_people_write_it(cron, expected):
    due = schedule(cron).due_after(datetime(2036, 1, 4, 12, tzinfo=UTC).timestamp())
    assert [f"{datetime.fromtimestamp(at, UTC):%a %d %H:%M}" for at in islice(due, 3)] == expected


@pytest.mark.parametrize(
    ("cron", "said"),
    [
        ("*/90 * * * *", "minute is 60 at most"),
        ("0 */36 * * *", "hour is 24 at most"),
        ("0 0 */45 * *", "day is 31 at most"),
        ("@reboot", "one of @yearly"),
        ("0 0 9 ? * 2", "name the weekday"),
        ("0 12 * * ? *", "bad month"),
    ],
)
def test_cron_that_would_not_do_what_it_says_is_refused(cron, said):
    with pytest.raises(SettingsError, match=said):
        schedule(cron)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("x-a:\N{NO-BREAK SPACE}&a\n  timeout_ms: 1\ntargets: [{<<: a}]", "no-break space"),
        ("router:\n  max_hops: 5\t\n", "line 2: .*tab at the end of the line"),
        ("router:\n  max_hops:\t5\n", "tab in column 12"),
        ("router:\n---\nregistry:\n", "line 3: a second document begins"),
        ("```yaml\nregistry:\n```", "Markdown"),
        ("schedules:\n- cron: @daily", "in quotes"),
    ],
)
def test_what_was_pasted_in_is_named(text, said):
    with pytest.raises(SettingsError, match=said):
        read(text)
