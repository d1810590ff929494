import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def scrape(url, token=""):
    """Our own families."""
    request = urllib.request.Request(f"{url}/metrics", None, {"Authorization": f"Bearer {token}"})
    with urllib.request.urlopen(request) as reply:
        families = text_string_to_metric_families(reply.read().decode())
        return [each for each in families if each.name.startswith(("agent_reach_", "gen_ai_"))]


def total(url, name, **labels):
    return sum(
        sample.value
        for family in scrape(url)
        for sample in family.samples
        if sample.name == f"agent_reach_{name}" and labels.items() <= sample.labels.items()
    )
