import pytest

from agent_reach import Task
from benchmarks.processes import wait_until
from tests.hosting.wire import NOWHERE, beat, listed, register_reachable, send, skill


def test_agents_are_found_by_words_tags_and_state(cluster, visitor):
    register_reachable(
        cluster, "writer", skill("digest", description="Kürzt die Straße"), tags=["a&b #1"]
    )
    register_reachable(cluster, "reader", tags=["a&b #1", "写作"])
    register_reachable(cluster, "resting")
    send(cluster.registry_url, "POST", "/v1/agents/resting/drain")
    for query, found in {
        "": ["reader", "resting", "writer"],
        "q=STRASSE+digest": ["writer"],
        "q=&tag=a%26b+%231": ["reader", "writer"],
        "tag=A%26B+%231&tag=%E5%86%99%E4%BD%9C": ["reader"],
        "state=drained": ["resting"],
        "q=nobody": [],
    }.items():
        assert visitor.get(f"/?{query}").ids("agent-") == found


def test_paging_shows_each_agent_once_and_keeps_the_filter(cluster, visitor):
    names = [f"agent{number:02}" for number in range(55)]
    for name in [*names, "other"]:
        register_reachable(cluster, name)
    first = visitor.get("/?q=agent")
    second = visitor.get(first.next)
    assert (first.ids("agent-") + second.ids("agent-"), second.next) == (names, None)


@pytest.mark.settings({"registry": {"ttl_sec": 1.5}})
def test_an_agents_page_shows_the_parts_of_its_health_and_their_trend(cluster, visitor):
    register_reachable(cluster, instance_id="i", max_concurrency=8)
    assert send(cluster.registry_url, "POST", "/v1/instances/i/report", {}).status == 204

    def shows_a_fall():
        beat(cluster, "i", load_level=0.8)
        page = visitor.get("/agents/worker")
        return b"to 0.80; its lowest was 0.80" in page.body and page

    text = wait_until(shows_a_fall).text
    assert "Spare capacity × 0.2520%" in text
    assert "80% of 8" in text


def test_a_schema_reads_as_a_list_of_fields_and_starts_a_task(cluster, visitor):
    line = {"properties": {"sku": {"type": "string"}, "part": {"$ref": "#/$defs/line"}}}
    schema = {
        "$defs": {"line": line},
        "required": ["lines", "speed"],
        "properties": {
            "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}, "minItems": 1},
            "speed": {"enum": ["slow", "fast"], "description": "How to ship."},
        },
    }
    register_reachable(cluster, "worker", skill("ship", input_schema=schema, output_schema=True))
    text = visitor.get("/agents/worker").text
    assert "lines list of object required minItems 1 lines[].sku string" in text
    assert 'speed "slow" | "fast" required How to ship.' in text
    assert '{ "lines": [], "speed": "slow" }' in visitor.get("/try?skill_id=ship").text


def test_one_replica_is_drained_and_an_absent_agent_can_be_undrained(cluster, visitor):
    for instance_id in "ab":
        register_reachable(cluster, instance_id=instance_id)
    page = visitor.press(visitor.get("/agents/worker"), "/drain", instance_id="b")
    assert [each["state"] for each in listed(cluster).values()] == ["alive", "drained"]

    visitor.press(page, "/drain")
    for instance_id in "ab":
        send(cluster.registry_url, "DELETE", f"/v1/instances/{instance_id}")
    assert visitor.get("/").ids("agent-") == ["worker"]
    assert "none, drained" in visitor.get("/").text
    visitor.press(visitor.get("/agents/worker"), "undrain")
    assert "none, drained" not in visitor.get("/").text


@pytest.mark.settings({"external_agents": [{"agent_id": "files", "mcp_command": ["./absent"]}]})
def test_an_external_agent_that_cannot_be_reached_says_why(visitor):
    wait_until(lambda: "cannot run absent" in visitor.get("/").text, timeout=60, every=0.1)
    assert "cannot run absent" in visitor.get("/agents/files").text


@pytest.mark.settings({"registry": {"router_urls": [NOWHERE]}})
def test_with_no_router_the_fleet_works_and_the_other_pages_say_so(cluster, visitor):
    register_reachable(cluster)
    assert visitor.get("/").ids("agent-") == ["worker"]
    assert visitor.get("/agents/worker").ids("skill-") == ["work"]
    pages = ["/tasks", "/tasks/t", "/inbox", "/calls", "/schedules", "/calls.jsonl", "/map"]
    form = visitor.get("/try")
    tried = visitor.press(form, "try", tags="work", payload="[42]", do="submit")
    for page in [*map(visitor.get, pages), tried]:
        assert (page.status, "No router is answering" in page.text) == (503, True)
    assert "[42]" in tried.text
    assert tried.form("try") == form.form("try")  # a router may have taken it, so its id stays


def test_a_skill_that_is_probed_shows_on_the_fleet_page_and_on_its_tasks(cluster, client, visitor):
    @cluster.agent("worker").skill
    def work(is_down: bool):
        if is_down:
            raise RuntimeError("429 <b>slow down</b>")

    client.submit_task(Task(skill_id="work", payload={"is_down": False}))
    tasks = [
        Task(task_id=f"t{each}", skill_id="work", payload={"is_down": True}) for each in "123456"
    ]
    for task in tasks:
        client.submit_task(task, wait=0)

    wait_until(lambda: b"429 &lt;b&gt;slow down" in visitor.get("/").body)
    wait_until(lambda: b"single tasks probe it" in visitor.get("/tasks/t6").body)
