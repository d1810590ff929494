"""Run chains and calls while routers and agents are killed and frozen, then check the record.

    python -m benchmarks.faults --tasks 10000 --kills 50 --seed 1 [--postgres]

On SQLite there are two routers and a registry. On PostgreSQL there are three routers and two
registries, which are struck too, and the database is restarted, cleanly or by a crash.

The seed fixes the chains and the faults, but not how they interleave. A new kind of work is an
entry in `STEPS` and a skill in `serve`; a new promise is a function in `CHECKS`.
"""

import argparse
import asyncio
import contextlib
import itertools
import math
import random
import signal
import statistics
import sys
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from agent_reach import AgentRuntime, AsyncClient, Conflict, Handoff, Hop, Task, Unavailable
from agent_reach.protocol.calls import OPEN
from agent_reach.protocol.tasks import FINAL
from benchmarks.ports import free_port
from benchmarks.processes import Deployment, Ledger, wait_until
from benchmarks.servers import Postgres

LEASE_SEC, TTL_SEC = 1, 2
SETTINGS = {
    "registry": {"ttl_sec": TTL_SEC},
    "router": {"lease_sec": LEASE_SEC, "max_attempts": 5, "retry_backoff_sec": 0.1},
}
ACTIONS = {  # of the counting target
    "create": {"path": "?action=create"},
    "pay": {"path": "?action=pay", "approval_required": True},
    "update": {"path": "?action=update", "idempotent": True},
}
TRANSPORTS = ["link", "link", "http", "http"]  # one agent each
# Skills, and how common each is.
STEPS = {"plain": 5, "blocking": 2, "once": 2, "delegating": 1, "acting": 3, "paying": 1}
TASKS_AT_ONCE, FAULTS_AT_ONCE = 60, 2
CANCELLED_SHARE = 0.03
OWN_CALL_SHARE = 0.2  # of callers, who make a call themselves, at two routers at once
# No task should need this long. One that does counts as lost.
TIMEOUT_SEC = 90


def serve(transport, ledger_path):
    """An agent. Each skill adds its name to `trail` and hands off to the next in `plan`."""
    runtime, starts = AgentRuntime("worker", transport=transport), Ledger(ledger_path)

    def hand_off(hop):
        plan, trail = hop.payload["plan"], [*hop.payload["trail"], hop.skill_id]
        output = {"plan": plan, "trail": trail}
        return output if trail == plan else Handoff(output, skill_id=plan[len(trail)])

    @runtime.skill
    async def plain(hop: Hop):
        hop.progress("working")
        await asyncio.sleep(random.uniform(0, 0.1))
        return hand_off(hop)

    @runtime.skill
    def blocking(hop: Hop):
        time.sleep(random.uniform(0, 0.1))
        return hand_off(hop)

    @runtime.skill(at_most_once=True)
    async def once(hop: Hop):
        starts.add(f"{hop.task_id} hop {hop.hop}")
        await asyncio.sleep(random.uniform(0, 0.1))
        return hand_off(hop)

    @runtime.skill
    async def delegating(hop: Hop):
        await asyncio.gather(*(hop.adelegate(chain(plan)) for plan in (["plain"], ["once"])))
        return hand_off(hop)

    async def act(hop, action, is_named):
        """A named side effect is worded afresh by each attempt."""
        params = {
            "side_effect": f"{hop.task_id} hop {hop.hop} {'named' if is_named else 'unnamed'}"
        }
        if is_named:
            params["words"] = random.random()
        request_id = f"hop {hop.hop}" if is_named else None
        await hop.areach("counter", action, params, request_id=request_id, check=False)

    @runtime.skill
    async def acting(hop: Hop):
        await asyncio.gather(
            act(hop, "create", True), act(hop, "create", False), act(hop, "update", True)
        )
        await asyncio.sleep(random.uniform(0, 0.1))
        return hand_off(hop)

    @runtime.skill
    async def paying(hop: Hop):
        await act(hop, "pay", True)
        return hand_off(hop)

    runtime.run()


def chain(plan):
    return Task(skill_id=plan[0], payload={"plan": plan, "trail": []})


@dataclass
class Evidence:
    accepted: list = field(default_factory=list)  # task ids
    seen: dict = field(default_factory=lambda: defaultdict(list))  # final records, as they came
    faults: Counter = field(default_factory=Counter)
    # Read once all is quiet. These cover sub-tasks too.
    records: dict = field(default_factory=dict)
    timelines: dict = field(default_factory=dict)
    starts: Counter = field(default_factory=Counter)  # of at_most_once handlers
    calls: dict = field(default_factory=dict)
    # The target's own account: action, side_effect, call_id
    side_effects: list = field(default_factory=list)
    logs: str = ""
    # On PostgreSQL, in Unix seconds.
    outages: list = field(default_factory=list)  # of the database: from, to
    lease_ends: dict = field(default_factory=dict)  # by router_id


def every_task_ends(evidence):
    for task_id in {*evidence.accepted, *evidence.records}:
        record = evidence.records.get(task_id)
        if record is None or record.state not in FINAL:
            yield f"{task_id} is {record.state if record else 'lost'}"


def every_timeline_ends_once(evidence):
    for task_id, events in evidence.timelines.items():
        if [event.seq for event in events] != list(range(1, len(events) + 1)):
            yield f"{task_id} has a gap in its timeline"
        ends = [(event.seq, event.data["state"]) for event in events if event.type == "finished"]
        if ends != [(len(events), evidence.records[task_id].state)]:
            yield f"{task_id} has {len(events)} events, and finished at {ends}"


def no_final_record_changes(evidence):
    """But for the usage of one that was cut short, which counts what was then under way."""
    for task_id, records in evidence.seen.items():
        now = evidence.records.get(task_id)
        for record in records:
            has_grown = now and record.state != "succeeded" and now.usage.tasks > record.usage.tasks
            if (replace(record, usage=now.usage) if has_grown else record) != now:
                yield f"{task_id} was {record}, and now is {now}"


def a_success_did_each_step_once(evidence):
    for task_id, record in evidence.records.items():
        plan = record.request.payload["plan"]
        done = [each.skill_id for each in record.attempts if each.status in ("done", "handoff")]
        if record.state == "succeeded" and not done == record.output["trail"] == plan:
            yield f"{task_id} did {done}, and should have done {plan}"


def no_at_most_once_handler_starts_twice(evidence):
    return (f"{hop} started {count} times" for hop, count in evidence.starts.items() if count > 1)


def no_unsafe_action_is_applied_twice(evidence):
    counts = Counter((action, side_effect) for action, side_effect, _ in evidence.side_effects)
    for (action, side_effect), count in counts.items():
        if count > 1 and not ACTIONS[action].get("idempotent"):
            yield f"{action} was applied {count} times for {side_effect}"


def every_call_ends(evidence):
    return (f"{id_} is {call.state}" for id_, call in evidence.calls.items() if call.state in OPEN)


def the_audit_log_agrees_with_the_target(evidence):
    applied = {call_id for *_, call_id in evidence.side_effects}
    for call_id in applied - evidence.calls.keys():
        yield f"{call_id} was applied, and is not on record"
    for call_id, call in evidence.calls.items():
        if call.state != "unknown" and (call_id in applied) != (call.state == "delivered"):
            yield f"{call_id} is {call.state}; applied: {call_id in applied}"


def nothing_is_paid_without_approval(evidence):
    for action, side_effect, call_id in evidence.side_effects:
        call = evidence.calls.get(call_id)
        if action == "pay" and not (call and [e.action for e in call.interventions] == ["approve"]):
            yield f"{side_effect} was paid by {call}"


def no_process_breaks(evidence):
    events = "task_crashed", "call_crashed", "request_failed", "loop_failed", "commit_failed"
    signs = [*(f'"{event}"' for event in events), "Traceback"]
    return (line[:2000] for line in evidence.logs.splitlines() if any(s in line for s in signs))


CHECKS = [
    every_task_ends,
    every_timeline_ends_once,
    no_final_record_changes,
    a_success_did_each_step_once,
    no_at_most_once_handler_starts_twice,
    no_unsafe_action_is_applied_twice,
    every_call_ends,
    the_audit_log_agrees_with_the_target,
    nothing_is_paid_without_approval,
    no_process_breaks,
]


class Trial:
    def __init__(self, deployment, target_port, seed, database):
        self.evidence = Evidence()
        self._database = database
        self._random = random.Random(seed)
        self._starts = Ledger(deployment.dir / "starts")
        self._side_effects = Ledger(deployment.dir / "side_effects")
        target = "-m", "benchmarks.counting_target", target_port, self._side_effects.path
        deployment.python(*target, url=f"http://127.0.0.1:{target_port}")
        agents = [
            deployment.python("-m", "benchmarks.faults", "--serve", transport, self._starts.path)
            for transport in TRANSPORTS
        ]
        wait_until(lambda: len(deployment.instances()) == len(agents), timeout=60)
        self._victims = {"router": deployment.routers, "agent": agents}
        if database:
            self._victims["registry"] = deployment.registries
        self._struck = defaultdict(asyncio.Lock)
        urls = deployment.router_urls
        self._clients = [AsyncClient(urls[n:] + urls[:n]) for n in range(len(urls))]

    async def run(self, tasks, kills):
        """Faults are spread over the tasks, not the clock, so they come under load at any speed."""
        kinds = list(self._victims)
        faults = [
            partial(self._strike, how, kinds[n % len(kinds)])
            for how, count in (("kill", kills), ("freeze", kills // 2))
            for n in range(count)
        ]
        if self._database:
            ways = "crash", "restart"
            faults += [partial(self._restart_database, ways[n % 2]) for n in range(kills // 4 + 1)]
        self._random.shuffle(faults)
        due = defaultdict(list)
        for number, fault in enumerate(faults, 1):
            due[number * tasks // (len(faults) + 1)].append(fault)
        task_room, fault_room = asyncio.Semaphore(TASKS_AT_ONCE), asyncio.Semaphore(FAULTS_AT_ONCE)
        async with asyncio.TaskGroup() as outer:
            operator = outer.create_task(self._operate())
            async with asyncio.TaskGroup() as group:

                async def begin(room, work):
                    await room.acquire()
                    group.create_task(work).add_done_callback(lambda _: room.release())

                for number in range(tasks):
                    await begin(task_room, self._call(random.Random(self._random.random())))
                    for fault in due[number]:
                        source = random.Random(self._random.random())
                        await begin(fault_room, fault(source))
            await self._settle()
            operator.cancel()
        await self._gather_evidence()

    async def _call(self, source):
        plan = source.choices(list(STEPS), list(STEPS.values()), k=source.randint(2, 4))
        client, other = source.sample(self._clients, 2)
        task_id = (await client.submit_task(chain(plan), wait=0)).task_id
        self.evidence.accepted.append(task_id)
        if source.random() < CANCELLED_SHARE:
            await asyncio.sleep(source.uniform(0, 0.3))
            with contextlib.suppress(Conflict):
                self._saw(await other.cancel(task_id))
        if source.random() < OWN_CALL_SHARE:
            options = {"request_id": task_id, "wait": TIMEOUT_SEC, "check": False}
            call = "counter", "create", {"side_effect": f"{task_id} caller"}
            await asyncio.gather(client.reach(*call, **options), other.reach(*call, **options))
        self._saw(await client.wait(task_id, TIMEOUT_SEC))

    async def _strike(self, how, kind, source):
        victim = source.choice(self._victims[kind])
        async with self._struck[victim]:
            await asyncio.sleep(source.uniform(0, 0.3))
            if how == "kill":
                victim.kill()
                await asyncio.sleep(source.uniform(0, 1.5 * LEASE_SEC))
                # A router that finds no database as it starts exits, for a supervisor to try again.
                needs_it = self._database and kind == "router"
                async with self._struck[self._database] if needs_it else contextlib.nullcontext():
                    await asyncio.to_thread(victim.start)
            else:
                limit_sec = LEASE_SEC if kind == "router" else TTL_SEC
                is_first = not self.evidence.faults[f"{kind} {how}"]  # then it is past the limit
                victim.freeze()
                await asyncio.sleep(source.choice([2.5] if is_first else [0.5, 2, 2.5]) * limit_sec)
                victim.thaw()
            self.evidence.faults[f"{kind} {how}"] += 1

    async def _restart_database(self, how, source):
        database = self._database
        async with self._struck[database]:
            began = time.time()
            try:
                number = signal.SIGQUIT if how == "crash" else signal.SIGINT
                await asyncio.to_thread(database.stop, number)
                await asyncio.sleep(source.uniform(0, 2 * LEASE_SEC))
            finally:
                await asyncio.to_thread(database.start)
            self.evidence.outages.append((began, time.time()))
            self.evidence.faults[f"database {how}"] += 1

    async def _operate(self):
        """The person who decides. Failing a task is the one answer that starts nothing again."""
        client = self._clients[0]

        async def decide(call):
            verdict = client.deny_call if random.random() < 0.1 else client.approve_call
            with contextlib.suppress(Conflict, Unavailable):
                await verdict(call.call_id, call.hold.hold_id)

        while True:
            await asyncio.sleep(0.2)
            await asyncio.gather(*map(decide, await client.list_calls(state="awaiting_approval")))
            for record in await client.list_tasks(state="needs_human"):
                with contextlib.suppress(Conflict, Unavailable):
                    hold_id = record.hold.hold_id
                    self._saw(await client.resolve(record.task_id, hold_id, error="given up"))

    async def _settle(self):
        """Sub-tasks of a task that ended early are cancelled a little later."""
        client = self._clients[0]
        for state in ("needs_human", "queued", "running") * 2:
            for record in await client.list_tasks(state=state, limit=1000):
                self._saw(await client.wait(record.task_id, TIMEOUT_SEC))
        for state in ("awaiting_approval", "running"):
            for call in await client.list_calls(state=state, limit=1000):
                await client.get_call(call.call_id, wait=TIMEOUT_SEC)

    async def _gather_evidence(self):
        evidence, client = self.evidence, self._clients[0]
        evidence.records = {each.task_id: each for each in await client.list_tasks(limit=10**9)}
        for task_id in evidence.records:
            evidence.timelines[task_id] = await client.events(task_id)
        evidence.starts = self._starts.counts()
        evidence.calls = {each.call_id: each for each in await client.list_calls(limit=10**9)}
        evidence.side_effects = [line.split("|") for line in self._side_effects.counts().elements()]
        evidence.logs = "".join(each.log for kind in self._victims.values() for each in kind)

    def _saw(self, record):
        if record.state in FINAL:
            self.evidence.seen[record.task_id].append(record)


def gather(tasks, kills, seed, database=None):
    """`database` is a running `Postgres`, or None for SQLite."""
    port = free_port()
    target = {
        "id": "counter",
        "base_url": f"http://127.0.0.1:{port}/",
        "retry": {"backoff_ms": 50},
        "actions": ACTIONS,
    }
    journal = database.new_journal() if database else "sqlite"
    settings = SETTINGS | {"targets": [target], "router": SETTINGS["router"] | {"journal": journal}}
    sizes = {"routers": 3, "registries": 2} if database else {"routers": 2}
    with Deployment(settings, **sizes) as deployment:
        trial = Trial(deployment, port, seed, database)
        asyncio.run(trial.run(tasks, kills))
    if database:
        for row in database.sql("SELECT router_id, expires_at FROM routers", journal).split():
            router_id, until = row.split("|")
            trial.evidence.lease_ends[router_id] = float(until)
    return trial.evidence


def takeover_delays(evidence):
    """For each task of a killed router, the seconds from its last renewal until the task moved.

    It died after that renewal, so these are upper bounds. Those that span an outage of the
    database, or the lease of grace that follows one, are left out.
    """
    for event in itertools.chain.from_iterable(evidence.timelines.values()):
        if event.type == "taken_over":
            moved = event.at.timestamp()
            lapsed = evidence.lease_ends.get(event.data["from_router_id"], math.inf)
            renewed = lapsed - LEASE_SEC
            is_clear = all(moved < a or b + LEASE_SEC < renewed for a, b in evidence.outages)
            if lapsed < moved and is_clear:  # a router that renewed later was only frozen
                yield moved - renewed


def violations(evidence):
    return [f"{check.__name__}: {found}" for check in CHECKS for found in check(evidence)]


def summary(evidence):
    def listed(counts):
        return ", ".join(f"{count} {name}" for name, count in Counter(counts).most_common())

    records, accepted = evidence.records.values(), len(evidence.accepted)
    calls = evidence.calls.values()
    unsafe = [e[:2] for e in evidence.side_effects if e[0] != "update"]
    repeats = sum(each.repeat_count for each in calls)
    events = Counter(event.type for each in evidence.timelines.values() for event in each)
    moved = ""
    if delays := list(takeover_delays(evidence)):
        moved = (
            f"\nmoved      {len(delays)} tasks of dead routers, with a lease of {LEASE_SEC} s: "
            f"in {statistics.median(delays):.2f} s (median), and {max(delays):.2f} s at most"
        )
    return f"""\
tasks      {accepted} accepted, and {len(records) - accepted} sub-tasks
faults     {listed(evidence.faults)}
states     {listed(each.state for each in records)}
errors     {listed(each.error.code for each in records if each.error) or "none"}
attempts   {listed(attempt.status for each in records for attempt in each.attempts)}
recovery   {events["taken_over"]} takeovers, {events["held"]} decisions by a person{moved}
once       {evidence.starts.total()} starts of {len(evidence.starts)} at_most_once hops
calls      {listed(each.state for each in calls)}; {repeats} repeats
failures   {listed(a.error.code for each in calls for a in each.attempts if a.error) or "none"}
unsafe     {len(unsafe)} applications of {len(set(map(tuple, unsafe)))} side effects"""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--tasks", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=50, help="and half as many freezes")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--postgres", action="store_true", help="start one, and use it")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        return serve(*options.serve)
    began = time.monotonic()
    with Postgres() if options.postgres else contextlib.nullcontext() as database:
        evidence = gather(options.tasks, options.kills, options.seed, database)
    found = violations(evidence)
    print(summary(evidence), *found[:20], sep="\n")
    print(f"{len(found)} violations in {time.monotonic() - began:.0f} s, seed {options.seed}")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
