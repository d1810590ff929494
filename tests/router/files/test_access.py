"""Who may read a file, and how it gets into a tree."""

import io
from dataclasses import dataclass

import msgspec
import pydantic
import pytest

from agent_reach import Fail, File, Handoff, Hop, InvalidRequest, NotFound, Task
from agent_reach.protocol.tasks import FINAL
from tests.router.tasks.stage import bearer

on_both = pytest.mark.journals("sqlite", "postgres")


@dataclass
class Report:
    summary: File
    sources: list[File]


class Order(pydantic.BaseModel):
    scan: File
    extra: File | None = None


def can_read(reader, file):
    try:
        reader.download(file)
    except NotFound as error:
        assert error.code == "unknown_file"
        return False
    return True


@on_both
def test_a_file_goes_through_hints_steps_subtasks_and_handoffs_to_its_caller_alone(site, tmp_path):
    site = site()

    @site.worker.skill
    async def shout(order: Order, hop: Hop) -> Order:
        loud = (await hop.adownload(order.scan)).upper()
        return Order(scan=await hop.aupload(loud, name="loud.txt"))

    @site.worker.skill
    def begin(scan: File, hop: Hop):
        def note() -> File:
            return hop.upload(b"noted", name="note.md")

        below = hop.delegate(Task(skill_id="shout", payload={"order": {"scan": scan}}))
        files = [below.output["scan"], hop.step("note", note)]
        return Handoff({"files": files}, skill_id="finish")

    @site.worker.skill
    def finish(files: list[File], hop: Hop) -> Report:
        return Report(hop.upload(b" ".join(map(hop.download, files)), name="all.txt"), files)

    (path := tmp_path / "résumé.txt").write_bytes(b"hello")
    scan = site.alice.upload(path)
    done = site.alice.submit_task(Task(skill_id="begin", payload={"scan": scan}))

    assert (scan.name, scan.media_type, scan.size) == ("résumé.txt", "text/plain", 5)
    assert done.state == "succeeded", done.error
    summary = done.output["summary"]
    assert summary == {
        "$file": summary["$file"],
        "name": "all.txt",
        "media_type": "text/plain",
        "size": 11,
    }
    assert site.alice.download(summary, to=tmp_path).read_bytes() == b"HELLO noted"
    assert can_read(site.client("admin"), summary)
    for stranger in (site.bob, site.client("worker"), site.client("finance")):
        assert not can_read(stranger, summary) and not can_read(stranger, scan)


def test_naming_a_file_that_one_cannot_read_opens_it_by_no_way(site):
    site = site(targets=[{"id": "api", "base_url": "http://127.0.0.1:1"}])
    secret = site.alice.upload(b"secret")
    refusals = []

    @site.worker.skill
    def pry(hop: Hop) -> File:
        for attempt in (
            lambda: hop.download(secret),
            lambda: hop.download(site.client("worker").upload(b"of its agent, not its tree")),
            lambda: hop.delegate(Task(skill_id="listen", payload={"x": secret})),
            lambda: hop.reach("api", params={"x": secret}),
        ):
            with pytest.raises(Exception) as refusal:
                attempt()
            refusals.append(refusal.value.code)
        return secret

    @site.worker.skill
    def listen(hop: Hop) -> str:
        files = hop.ask("Which?", returns=File), hop.receive("more", returns=File)
        return b" ".join(map(hop.download, files)).decode()

    pried = site.bob.submit_task(Task(skill_id="pry"))
    assert (pried.state, pried.error.code) == ("failed", "invalid_output")
    assert set(refusals) == {"unknown_file"}

    held = site.bob.submit_task(Task(skill_id="listen"))
    for attempt in (
        lambda: site.bob.submit_task(Task(skill_id="listen", payload={"x": [secret]})),
        lambda: site.bob.submit_task(
            Task(skill_id="listen", context={"x": msgspec.to_builtins(secret)})
        ),
        lambda: site.bob.answer(held.task_id, held.hold.hold_id, secret),
        lambda: site.bob.signal(held.task_id, "more", secret),
    ):
        with pytest.raises(NotFound, match=secret.id):
            attempt()
    with pytest.raises(Exception, match=secret.id):
        site.bob.reach("api", params={"x": secret})
    assert not can_read(site.bob, secret)

    site.bob.answer(held.task_id, held.hold.hold_id, site.bob.upload(b"own"))
    site.client("admin").signal(held.task_id, "more", secret)  # an operator may read any
    assert site.bob.wait(held.task_id).output == "own secret"


def test_a_task_id_that_is_taken_lets_no_file_in_or_out(site):
    site = site()
    mine, yours = site.alice.upload(b"mine"), site.bob.upload(b"yours")
    site.alice.submit_task(Task(task_id="t", tags=["nobody"], payload=mine))

    with pytest.raises(Exception, match="someone else"):
        site.bob.submit_task(Task(task_id="t", tags=["nobody"], payload=yours))

    assert not can_read(site.alice, yours) and not can_read(site.bob, mine)


def test_a_false_size_is_refused_and_other_uses_of_the_key_are_plain_data(site):
    site = site()
    lie = msgspec.structs.replace(site.alice.upload(b"12345"), size=1)

    with pytest.raises(InvalidRequest, match="is 5"):
        site.alice.submit_task(Task(tags=["nobody"], payload=lie))
    plain = Task(tags=["nobody"], payload={"$file": "notes.txt"})
    assert site.alice.submit_task(plain).state in FINAL


@on_both
def test_a_retry_keeps_the_files_and_a_turn_reads_those_of_its_history(site):
    site, uploads = site(), []

    @site.worker.skill
    def draft(scan: File, hop: Hop) -> File:
        uploads.append(hop.upload(io.BytesIO(hop.download(scan) * 2)))
        if len(uploads) == 1:
            raise Fail("not yet")
        return uploads[0]

    @site.worker.skill
    def recall(hop: Hop) -> list[str]:
        files = hop.history[-1]["payload"]["scan"], hop.history[-1]["output"]
        return [hop.download(each).decode() for each in files]

    @site.worker.skill
    def guess(hop: Hop) -> bool:
        return can_read(hop, uploads[0])

    payload = {"scan": site.alice.upload(b"a")}
    failed = site.alice.submit_task(Task(skill_id="draft", payload=payload, session_id="s"))

    assert site.client("admin").retry(failed.task_id).state == "succeeded"
    assert uploads[0] == uploads[1] and len(site.stored()) == 2
    assert site.alice.submit_task(Task(skill_id="recall", session_id="s")).output == ["a", "aa"]
    assert site.alice.submit_task(Task(skill_id="guess", session_id="other")).output is False


async def test_no_spelling_of_a_reference_and_no_borrowed_task_id_opens_a_file(site, http):
    site = site(targets=[{"id": "api", "base_url": "http://127.0.0.1:1"}])

    @site.worker.skill
    def look(scan: File) -> int:
        return scan.size

    alice = site.async_client("alice")
    secret = await alice.upload(b"secret")
    seen = await alice.submit_task(Task(skill_id="look", payload={"scan": secret}))
    task = {"skill_id": "look", "payload": {"scan": msgspec.to_builtins(secret)}}
    escaped = msgspec.json.encode(task).replace(b"$file", rb"\u0024fil\u0065")

    for kind, body in ("json", escaped), ("msgpack", msgspec.msgpack.encode(task)):
        headers = bearer("bob") | {"Content-Type": f"application/{kind}"}
        async with http.post(f"{site.router_url}/v1/tasks", data=body, headers=headers) as reply:
            assert (await reply.json())["code"] == "unknown_file"
    with pytest.raises(Exception, match=secret.id):  # its agent, once the hop is over
        await site.async_client("worker").reach("api", params={"x": secret}, task_id=seen.task_id)
