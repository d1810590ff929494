"""An agent's hops under `dev`: each is reported, and none begins once the code is out of date."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from msgspec import UNSET

from agent_reach.agent.executions import Execution, Executions, Sink, encode_answer
from agent_reach.agent.hop import Hop
from agent_reach.protocol import codec, hops
from agent_reach.testing.schema_check import first_fault
from agent_reach_cli.development.messages import HopEvent
from agent_reach_cli.escapes import exact_json

_MAX_DETAIL = 300
_ANSWER: Any = hops.Answer


class ReportedExecutions(Executions):
    def __init__(
        self, *args: Any, is_outdated: Callable[[], bool], report: Callable[[HopEvent], None]
    ) -> None:
        super().__init__(*args)
        self.loop = asyncio.get_running_loop()
        self._is_outdated = is_outdated
        self._on_event = report
        self._began: dict[str, float] = {}  # by hop_token, until the hop's end is reported

    def run(self, request: hops.HopRequest, sink: Sink) -> None:
        """A watcher is always a little late, and a task may follow a save at once."""
        self._accepting = self._accepting and not self._is_outdated()
        super().run(request, sink)

    def _suspend(self, hop_token: str, waiting_for: list[str]) -> None:
        self._report_end(self.running[hop_token].hop, "suspended", "it runs again after its wait")
        super()._suspend(hop_token, waiting_for)

    async def _run_handler(self, execution: Execution) -> None:
        hop = execution.hop
        self._began[hop.hop_token] = time.monotonic()
        again = f"attempt {hop.attempt}: " * (hop.attempt > 1)
        self._report(hop, "started", again + _json(hop.payload))
        try:
            await super()._run_handler(execution)
        finally:
            self._report_end(hop, "cancelled")

    def _answer(self, execution: Execution, answer: hops.Answer) -> None:
        """What is sent may differ from what the handler gave, as when that is not JSON."""
        hop = execution.hop
        match codec.from_json(encode_answer(answer, execution.max_body_bytes), _ANSWER):
            case hops.Done(output) | hops.HandedOff(output=output) if output is not UNSET and (
                fault := first_fault(output, execution.handler.output_schema)
            ):  # the router will find the same, and not tell the agent
                self._report_end(hop, "failed", f"invalid_output: {fault}")
            case hops.Done(output):
                self._report_end(hop, "done", _json(output))
            case hops.HandedOff(to):
                wanted = to.skill_id or ", ".join(to.tags) or to.intent
                self._report_end(hop, "handoff", f"to {wanted}")
            case hops.Rejected(reason):
                self._report_end(hop, "rejected", reason)
            case hops.Deferred(detail=detail):
                self._report_end(hop, "retry_later", detail)
            case hops.Failed(error, traceback=traceback):
                self._report_end(hop, "failed", f"{error.code}: {error.detail}", traceback)
        super()._answer(execution, answer)

    def _note(self, hop_token: str, body: bytes) -> None:
        if execution := self.running.get(hop_token):
            match codec.from_json(body, hops.Note):
                case hops.Note("log", {"level": level, "message": message, **fields}):
                    rest = f" {_json(fields)}" if fields else ""
                    self._report(execution.hop, str(level), f"{message}{rest}")
                case hops.Note("progress", data):
                    self._report(execution.hop, "progress", _json(data))
        super()._note(hop_token, body)

    def _report_end(
        self, hop: Hop, word: str, detail: str = "", traceback: str | None = None
    ) -> None:
        if (began := self._began.pop(hop.hop_token, None)) is not None:
            self._report(hop, word, detail, (time.monotonic() - began) * 1000, traceback)

    def _report(self, hop: Hop, word: str, detail: str, *more: Any) -> None:
        detail = detail[:_MAX_DETAIL] + "…" * (len(detail) > _MAX_DETAIL)
        self._on_event(HopEvent(hop.task_id, hop.skill_id, word, detail, *more))


def _json(value: Any) -> str:
    return exact_json(value, indent=0)
