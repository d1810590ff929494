"""The how-to's ten lines of YAML lead to an approved call."""

import re

import yaml
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from agent_reach.testing import Cluster
from benchmarks.processes import ROOT
from tests.docs.test_pages import blocks


def settings_at(url):
    text = blocks("docs/how-to/call-a-published-api.md", "yaml")[0]
    assert len(text.splitlines()) <= 10
    text = re.sub(r"https://\w+\.example", url, text).replace("examples/", f"{ROOT}/examples/")
    return yaml.safe_load(re.sub(r"\$\{(\w+)\}", r"value-of-\1", text))


async def test_from_a_description_to_an_approved_call():
    seen = {}

    async def serve(request):
        seen[request.path] = request.headers["Authorization"], await request.text()
        return web.json_response({"access_token": "issued"})

    async with (
        RawTestServer(serve) as server,
        Cluster(settings_at(str(server.make_url("")))) as cluster,
    ):
        support = cluster.async_client("value-of-SUPPORT_TOKEN")
        held = await support.reach("billing", "createRefund", {"id": "A-1", "amount": 120})
        finance = cluster.async_client("value-of-FINANCE_TOKEN")
        await finance.approve_call(held.call_id, held.hold.hold_id, params={"amount": 80})

    assert seen["/v2/invoices/A-1/refunds"] == ("Bearer issued", "amount=80")
