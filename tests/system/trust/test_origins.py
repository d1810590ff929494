"""With identities, another site's page is refused even if a proxy has given its request a token."""

import pytest

from agent_reach_hosting import settings_file
from agent_reach_hosting.settings_file import SettingsError
from tests.hosting.wire import send
from tests.router.tasks.stage import identities
from tests.system.trust.routes import cluster_with_routes, filled

SETTINGS = {"agents": identities(boss={"roles": ["agent", "caller", "operator"]})}
HOST = {"Host": "reach.example"}
BY_HTTPS = {"X-Forwarded-Proto": "https"}


@pytest.fixture(scope="module")
def guarded():
    with cluster_with_routes(SETTINGS) as cluster:
        yield cluster


def status(cluster, origin, headers=None):
    headers = {"Origin": origin} | (headers or {})
    return send(cluster.router_url, "GET", "/v1/tasks", None, "boss", headers).status


def test_every_route_of_the_api_refuses_a_foreign_origin(guarded):
    foreign = {"Origin": "https://evil.example"}
    routes = [("router", *each) for each in guarded.routes["router"]]
    routes += [("registry", *each) for each in guarded.routes["registry"] if "/v1/" in each[1]]

    def is_refused(service, method, path):
        reply = send(guarded.urls[service], method, filled(path, "none"), None, "boss", foreign)
        return reply.status == 403 and (method == "HEAD" or b"foreign_origin" in reply.body)

    assert {each[2] for each in routes if not is_refused(*each)} == {"/healthz", "/readyz"}


@pytest.mark.parametrize(
    ("origin", "headers", "expected"),
    [
        ("http://reach.example", HOST, 200),
        ("https://reach.example", HOST | BY_HTTPS, 200),
        ("https://reach.example", HOST, 200),
        ("https://reach.example", {"Host": "Reach.Example:443"}, 200),
        ("https://reach.example", {"X-Forwarded-Host": "reach.example, inner"}, 200),
        ("https://reach.example:8443", HOST | {"Sec-Fetch-Site": "same-origin"}, 200),
        ("http://reach.example", HOST | BY_HTTPS, 403),
        ("https://reach.example:8443", HOST | {"Sec-Fetch-Site": "same-site"}, 403),
        ("https://reach.example.evil.example", HOST, 403),
        ("null", HOST, 403),
        ("", HOST, 403),
        ("https://[oops", HOST, 403),
        ("https://\xff:x", {"Host": "\xff:x"}, 403),
    ],
)
def test_its_own_origin_passes_also_through_a_proxy(guarded, origin, headers, expected):
    assert status(guarded, origin, headers) == expected


@pytest.mark.settings(
    SETTINGS | {"allowed_origins": ["https://App.example:443/", "chrome-extension://abc"]}
)
def test_a_listed_origin_passes(cluster):
    origins = "https://app.example", "chrome-extension://abc", "http://app.example"
    assert [status(cluster, each) for each in origins] == [200, 200, 403]


@pytest.mark.parametrize("origin", ["*", "null", "app.example", "https://*.example", "http://a/b"])
def test_only_an_origin_can_be_listed(origin):
    with pytest.raises(SettingsError, match=r"allowed_origins\[0\].*expected an origin"):
        settings_file.parse(f"allowed_origins: ['{origin}']".encode(), "server.yaml", {})
