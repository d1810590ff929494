"""A full disk, and files that are locked or damaged."""

import contextlib
import resource
import sqlite3

from benchmarks.processes import wait_until


@contextlib.contextmanager
def full_disk(site):
    """No file of theirs can be written to, the log included."""

    def limit_files(max_bytes):
        for each in site.services:
            limits = max_bytes, resource.RLIM_INFINITY
            resource.prlimit(each.popen.pid, resource.RLIMIT_FSIZE, limits)

    limit_files(0)
    yield
    limit_files(resource.RLIM_INFINITY)


def test_on_a_full_disk_new_tasks_are_refused_and_answers_wait_for_room(deploy):
    site = deploy()
    running = site.in_mid_handler()
    checkpoint = site.dir / "registry" / "registry.checkpoint"

    with full_disk(site):
        site.gate.set()
        wait_until(lambda: site.ends)
        site.agent.skill("added_meanwhile")(lambda: None)

        assert site.offer("refused").problem == (503, "journal_unavailable")
        assert site.ask("GET", "/readyz").problem == (503, "journal_unavailable")
        assert site.client.get_task(running).state == "running"

    site.check_well(running)
    assert site.ask("GET", "/v1/tasks/refused").status == 404
    wait_until(lambda: checkpoint.exists() and b"added_meanwhile" in checkpoint.read_bytes())


def test_a_journal_that_another_program_has_locked_is_named_and_can_still_be_read(deploy):
    site = deploy(router={"lease_sec": 60})  # so that the task waits behind no renewal
    running = site.in_mid_handler()

    with contextlib.closing(sqlite3.connect(site.journal_path, timeout=20)) as other:
        other.execute("BEGIN IMMEDIATE")
        refusal = site.offer("refused")

        assert refusal.problem == (503, "journal_unavailable")
        assert "database is locked" in refusal.json["detail"]
        assert site.client.get_task(running).state == "running"

    site.check_well(running)


def test_a_journal_that_is_cut_short_stops_the_start_and_is_left_alone(deploy):
    site = deploy()
    site.check_well()
    site.router.terminate()
    whole = site.journal_path.read_bytes()
    site.journal_path.write_bytes(half := whole[: len(whole) // 2])

    assert site.router.start(wait=False).popen.wait(60) == 1

    assert site.router.log.splitlines()[-1] == (
        "Error: the journal journal.sqlite in the data_dir cannot be used: "
        "database disk image is malformed"
    )
    assert site.journal_path.read_bytes() == half


def test_a_damaged_page_fails_only_the_requests_that_need_it(deploy):
    site = deploy()
    rows = [{"number": 1, "text": "doomed" * 10_000}]
    doomed = site.succeed(skill_id="echo", payload={"rows": rows}).task_id
    site.succeed(skill_id="echo", payload={"rows": []})
    site.router.terminate()
    whole = site.journal_path.read_bytes()
    pages = [whole[start : start + 4096] for start in range(0, len(whole), 4096)]
    damaged = [b"\xff" * 4096 if page.count(b"doomed") > 680 else page for page in pages]
    site.journal_path.write_bytes(b"".join(damaged))

    site.router.start()

    refusal = site.ask("GET", f"/v1/tasks/{doomed}")
    assert refusal.problem == (503, "journal_unavailable")
    assert "malformed" in refusal.json["detail"]
    site.check_well()


def test_a_damaged_checkpoint_is_ignored_and_a_running_hop_is_not_lost(deploy):
    site = deploy(registry={"ttl_sec": 6})
    running = site.in_mid_handler()
    checkpoint = site.dir / "registry" / "registry.checkpoint"
    wait_until(checkpoint.exists)
    site.registry.kill()
    checkpoint.write_bytes(checkpoint.read_bytes()[:-9])

    site.registry.start()

    wait_until(lambda: "its checksum does not match" in site.registry.log)
    wait_until(site.instances)
    site.check_well(running)
