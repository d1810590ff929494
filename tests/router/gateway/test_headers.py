"""The headers that go to a target, and replies with more than aiohttp reads by itself."""

import pytest

from tests.router.gateway.stage import reply

pytestmark = pytest.mark.journals("sqlite")


@pytest.mark.parametrize(
    ("count", "size", "state"),
    [
        (1, 9_000, "delivered"),
        (1, 65_000, "delivered"),
        (500, 100, "delivered"),
        (1, 66_000, "unknown"),
        (520, 100, "unknown"),
    ],
)
async def test_a_reply_is_read_up_to_a_bound_on_its_headers(gateway, outside, count, size, state):
    headers = {f"X-Policy-{number}": "p" * size for number in range(count)}
    api = await gateway((await outside(reply(b"{}", **headers))).target())

    assert (await api.reach())["state"] == state


@pytest.mark.parametrize(("quotes", "spelling"), [(False, "{}"), (True, '"{}"')])
async def test_the_idempotency_key_is_bare_unless_a_target_wants_the_drafts_string(
    gateway, outside, quotes, spelling
):
    system = await outside()
    call = await (await gateway(system.target(quote_idempotency_key=quotes))).reach()

    assert system.seen[0].headers["Idempotency-Key"] == spelling.format(call["call_id"])
