"""Looking at a fleet from outside, and skills that several stories use."""

import json
import urllib.request

TIMEOUT_SEC = 30


def instances(cluster):
    with urllib.request.urlopen(f"{cluster.registry_url}/v1/agents", timeout=10) as reply:
        return json.load(reply)["items"]


def forget(cluster, agent):
    url = f"{cluster.registry_url}/v1/instances/{agent.instance_id}"
    urllib.request.urlopen(urllib.request.Request(url, method="DELETE"), timeout=10).close()


def statuses(record):
    return [attempt.status for attempt in record.attempts]


def notes(events, kind):
    return [event.data for event in events if event.type == kind]


def echo(payload):
    return payload
