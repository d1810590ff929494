"""How long a large OpenAPI description takes to load, and what its reload does to traffic.

python -m benchmarks.descriptions
"""

import argparse
import json
import statistics
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import yaml

from agent_reach import Client
from agent_reach_cli.launcher import settings_from
from benchmarks.ports import free_port
from benchmarks.processes import Deployment

WRITERS = {
    "JSON": lambda value: json.dumps(value, separators=(",", ":")),
    "YAML": lambda value: yaml.dump(value, Dumper=getattr(yaml, "CSafeDumper", yaml.SafeDumper)),
}


def content(number):
    return {"application/json": {"schema": {"$ref": f"#/components/schemas/Thing{number}"}}}


def thing(number):
    """Each refers to the next, in rings of ten."""
    fields = {
        f"field_{each}": {"type": "string", "maxLength": 80, "description": f"Field {each} of it"}
        for each in range(12)
    }
    following = number - number % 10 + (number + 1) % 10
    fields["id"] = {"type": "integer", "readOnly": True}
    fields["next"] = {"$ref": f"#/components/schemas/Thing{following}"}
    return {"type": "object", "required": ["id", "field_0"], "properties": fields}


def operation(method, number):
    parameters = [
        {"name": name, "in": place, "required": place == "path", "schema": {"type": "string"}}
        for name, place in (("key", "path"), ("expand", "query"), ("X-Reason", "header"))
    ]
    body = {"requestBody": {"content": content(number)}} if method == "put" else {}
    return body | {
        "operationId": f"{method}Thing{number}",
        "summary": f"The operation {method} on thing {number}",
        "parameters": parameters,
        "responses": {"200": {"description": "The thing", "content": content(number)}},
    }


def description(things):
    paths = {
        f"/things{number}/{{key}}": {each: operation(each, number) for each in ("get", "put")}
        for number in range(things)
    }
    schemas = {f"Thing{number}": thing(number) for number in range(things)}
    return {"openapi": "3.0.3", "paths": paths, "components": {"schemas": schemas}}


def text_of(write, megabytes):
    bytes_each = len(write(description(100))) / 100
    return write(description(10 * int(megabytes * 1e6 / bytes_each / 10 + 1)))


def target(file):
    return {"id": "big", "base_url": "http://127.0.0.1:1", "openapi": {"file": file, "only": "*"}}


def load(file):
    began = time.process_time()
    [loaded] = settings_from({"targets": [target(str(file))]}).targets
    return len(loaded.actions), time.process_time() - began


def latencies_ms(client, is_over):
    """Of calls that follow each other without a gap, so the longest is the longest pause."""
    found = []
    while not is_over():
        began = time.monotonic()
        assert client.reach("echo").effect == "applied"
        found.append(1000 * (time.monotonic() - began))
    return found


def reload(file, text):
    """The seconds that it takes, and the latencies before it and during it."""
    port = free_port()
    echo = {"id": "echo", "base_url": f"http://127.0.0.1:{port}"}
    file.write_text(json.dumps(description(10)))
    with Deployment({"targets": [echo, target(str(file))]}) as site, ThreadPoolExecutor() as pool:
        site.python("-m", "benchmarks.echoes", "echo", port, url=echo["base_url"])
        file.write_text(text)
        with Client(site.router_url) as client:
            client.reach("echo")
            until = time.monotonic() + 2
            before = latencies_ms(client, lambda: time.monotonic() > until)
            url, began = f"{site.router_url}/v1/admin/reload", time.monotonic()
            reloading = pool.submit(urllib.request.urlopen, url, b"", timeout=120)
            during = latencies_ms(client, reloading.done)
        reloading.result().close()
        return time.monotonic() - began, before, during


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--megabytes", type=float, default=10)
    megabytes = parser.parse_args().megabytes
    columns = "File", "Actions", "Load, CPU seconds", "Reload, seconds"
    columns += "Calls before it, median / longest ms", "Calls during it"
    print("|", " | ".join(columns), "|\n|---|--:|--:|--:|--:|--:|")
    for name, write in WRITERS.items():
        with tempfile.TemporaryDirectory() as folder:
            (file := Path(folder, "api")).write_text(text := text_of(write, megabytes))
            actions, cpu_sec = load(file)
            reload_sec, *phases = reload(file, text)
        cells = [f"{len(text) / 1e6:.1f} MB of {name}", f"{actions:,}", f"{cpu_sec:.1f}"]
        cells += [f"{reload_sec:.1f}"]
        cells += [f"{statistics.median(each):.0f} / {max(each):.0f}" for each in phases]
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
