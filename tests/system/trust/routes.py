"""Every route that a running service answers, read from its own table."""

import contextlib
import re
from unittest import mock

from agent_reach.testing import Cluster
from agent_reach_hosting import http_server


@contextlib.contextmanager
def cluster_with_routes(settings):
    """Its `routes` are (method, path) by service, and its `urls` are by service too."""
    with (
        mock.patch.object(http_server, "serving", wraps=http_server.serving) as spy,
        Cluster(settings) as cluster,
    ):
        services = (call.args[:2] for call in spy.call_args_list)
        cluster.routes = {name: sorted(routes_of(service.app)) for name, service in services}
        cluster.urls = {"registry": cluster.registry_url, "router": cluster.router_url}
        yield cluster


def routes_of(app):
    for route in app.router.routes():
        if route.handler is not http_server._no_route:
            pattern = route.resource.get_info().get("pattern")
            choice = pattern and re.search(r"<action>([\w|]+)", pattern.pattern)
            for action in choice[1].split("|") if choice else [""]:
                yield route.method, route.resource.canonical.replace("{action}", action)


def filled(path, its_id):
    return re.sub(r"\{\w+\}", its_id, path.replace("{name}", "icon.svg").replace("{seq}", "1"))
