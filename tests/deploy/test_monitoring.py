"""Other tests hold the manual's table to what is served, and these hold the rules to it."""

import json
import re
import shutil
import subprocess

import yaml

from benchmarks.processes import ROOT

PROMETHEUS = ROOT / "deploy/prometheus"
[GROUP] = yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"]
PANELS = json.loads((ROOT / "deploy/grafana/dashboard.json").read_text())["panels"]
QUERIES = [target["expr"] for panel in PANELS for target in panel.get("targets", [])]


def test_each_alert_fires_on_its_fault_and_not_on_a_blip(program):
    tests = PROMETHEUS / "alerts.test.yml"
    subprocess.run([program("promtool"), "test", "rules", tests], check=True)

    expected = re.findall(r'alertname="(\w+)"', tests.read_text())
    assert expected == [rule["alert"] for rule in GROUP["rules"]]


def test_prometheus_accepts_its_settings_and_the_dashboards_queries(program, tmp_path):
    shutil.copytree(PROMETHEUS, tmp_path, dirs_exist_ok=True)
    (tmp_path / "metrics-token").write_text("any")
    rules = [{"record": "q", "expr": each.replace("$__rate_interval", "1m")} for each in QUERIES]
    (tmp_path / "panels.yml").write_text(yaml.safe_dump({"groups": [GROUP | {"rules": rules}]}))

    for args in (["config", "prometheus.yml"], ["rules", "--lint=none", "panels.yml"]):
        subprocess.run([program("promtool"), "check", *args], cwd=tmp_path, check=True)


def test_every_metric_and_label_that_is_asked_for_is_served():
    page = (ROOT / "docs/reference/telemetry.md").read_text(encoding="utf-8")
    served = dict(re.findall(r"^\| `(agent_reach_\w+)` \|(.*?)\|", page, re.M))

    for query in QUERIES + [rule["expr"] for rule in GROUP["rules"]]:
        names = re.findall(r"(agent_reach_\w+?)(?:_count|_bucket)?\b", query)
        assert set(names) <= served.keys(), query
        offered = re.findall(r"\w+", " ".join(served[name] for name in names))
        asked = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)|$", query)))
        asked += re.findall(r'(\w+)[=!][=~]?"', query)
        assert set(asked) <= {*offered, "le", "job", "instance"}, query
