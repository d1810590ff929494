"""Signing out ends the session, and not only one browser's copy of its cookie."""

import copy

import pytest

from agent_reach.testing import Cluster
from benchmarks.ports import free_port
from benchmarks.processes import Deployment, wait_until
from tests.registry.console.test_sign_in import SESSION, identities
from tests.registry.console.visitor import Visitor

SETTINGS = {"service_token": "between", "agents": identities()}


def signed_in(url):
    """Gives the browser, and a copy of its cookies."""
    visitor = Visitor(url)
    visitor.sign_in("operator-token")
    return visitor, copy.deepcopy(visitor.cookies)


def sign_out(visitor):
    visitor.press(visitor.get("/"), "logout")


def opens(url, cookies):
    visitor = Visitor(url)
    visitor.cookies = copy.deepcopy(cookies)
    return visitor.get("/").url.path == "/"


@pytest.mark.settings(SETTINGS)
def test_signing_out_ends_every_copy_of_that_session_and_no_other(cluster):
    url = cluster.registry_url
    (visitor, copied), (_, elsewhere) = signed_in(url), signed_in(url)
    assert opens(url, copied)

    sign_out(visitor)

    sealed = copied[SESSION].value
    for spelling in (sealed, sealed + "=", sealed.rstrip("="), f"{sealed[:9]}!{sealed[9:]}"):
        copied[SESSION] = spelling
        assert not opens(url, copied)
    assert opens(url, elsewhere)
    assert visitor.sign_in("operator-token").url.path == "/"


@pytest.mark.settings(SETTINGS)
def test_signing_in_again_ends_the_session_that_it_replaces(cluster):
    visitor, first = signed_in(cluster.registry_url)
    assert visitor.sign_in("operator-token").url.path == "/"
    assert not opens(cluster.registry_url, first)


def test_a_sign_out_outlasts_a_kill_of_the_registry():
    with Deployment(SETTINGS) as site:
        (visitor, copied), (_, other) = signed_in(site.registry_url), signed_in(site.registry_url)
        sign_out(visitor)

        site.registry.kill()
        site.registry.start()

        assert [opens(site.registry_url, each) for each in (copied, other)] == [False, True]


def test_a_sign_out_reaches_a_peer_also_one_that_was_away():
    def registry(number):
        own = {"listen": urls[number].removeprefix("http://"), "peers": urls}
        return Cluster(SETTINGS | {"registry": own})

    urls = [f"http://127.0.0.1:{free_port()}" for _ in range(2)]
    with registry(0):
        (early, early_copy), (late, late_copy) = signed_in(urls[0]), signed_in(urls[0])
        sign_out(early)
        with registry(1):
            wait_until(lambda: not opens(urls[1], early_copy))
            assert opens(urls[1], late_copy)
            sign_out(late)
            wait_until(lambda: not opens(urls[1], late_copy))
