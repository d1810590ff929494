"""One child after another, and what the terminal shows of them."""

import asyncio
import os
import time
from collections.abc import Mapping
from typing import Any

from agent_reach_cli import render
from agent_reach_cli.development import messages
from agent_reach_cli.development.messages import HopEvent, Serving, StartFailed
from agent_reach_cli.development.process import AgentProcess
from agent_reach_cli.exits import CommandError, Exit
from agent_reach_cli.screen import Cell, Screen, styled

_AFTER_CRASH_SEC = 1
_PATHS_SHOWN = 3


class Supervisor:
    def __init__(self, target: str, env: Mapping[str, str], screen: Screen) -> None:
        self._target = target
        self._env = env
        self._screen = screen
        self._alive: dict[AgentProcess, asyncio.Task[int]] = {}
        self._is_first = True

    async def run(self) -> None:
        """Until it is cancelled."""
        try:
            while True:
                await self._run_one_version()
                self._is_first = False
        finally:
            for each in self._alive.values():
                each.cancel()
            await asyncio.gather(*self._alive.values(), return_exceptions=True)

    async def _run_one_version(self) -> None:
        """Returns when another process is due."""
        older, child = dict(self._alive), AgentProcess(self._show_hop)
        self._alive[child] = ended = asyncio.create_task(child.run(self._target, self._env))
        ended.add_done_callback(lambda _: self._alive.pop(child))
        changed = asyncio.create_task(child.until_changed())
        try:
            await _first_of(child.started, ended, changed)
            if has_served := child.started.done() and not child.failure:
                self._show_serving(child.started.result())
                for each in older:
                    each.order(messages.RETIRE)
                await _first_of(ended, changed)
            elif not child.failure:
                child.order(messages.RETIRE)

            if child.failure:
                if child.failure.cause == "in_use" and older:
                    return await self._make_way(older)
                self._show_failure(child.failure)
            elif not changed.done():
                self._say(styled(f"The agent has exited with code {ended.result()}.", "red"))
                if has_served:
                    return await asyncio.sleep(_AFTER_CRASH_SEC)
            self._show_change(await changed)
        finally:
            changed.cancel()

    async def _make_way(self, older: Mapping[AgentProcess, asyncio.Task[int]]) -> None:
        self._say("A port or a lock is in use, so the old code stops first.")
        for each in older:
            each.order(messages.MAKE_WAY)
        await asyncio.wait(older.values())

    def _show_serving(self, started: Serving | StartFailed) -> None:
        assert isinstance(started, Serving)
        for agent_id, skills in started.skills.items():
            self._say(
                styled("Serving ", "green"), f"{agent_id}: {', '.join(skills) or 'no skills'}"
            )

    def _show_failure(self, failure: StartFailed) -> None:
        if failure.cause == "wrong_target" and self._is_first:
            raise CommandError(Exit.USAGE, failure.detail)
        self._say(styled(f"{self._target} cannot start. Waiting for a change.", "red"))
        self._screen.quote(failure.detail)

    def _show_change(self, paths: list[str]) -> None:
        names = sorted({os.path.relpath(each) for each in paths})
        more = f" and {len(names) - _PATHS_SHOWN} more" * (len(names) > _PATHS_SHOWN)
        self._say(styled("Restarting", "yellow"), f" for {', '.join(names[:_PATHS_SHOWN])}{more}")

    def _show_hop(self, event: HopEvent) -> None:
        took = "" if event.took_ms is None else f" in {render.duration(event.took_ms)}"
        lead = styled(f"{event.task_id}  ", "dim"), f"{event.skill_id}  "
        self._say(*lead, render.state(event.word), f"{took}  {event.detail}")
        if event.traceback:
            self._screen.quote(event.traceback)

    def _say(self, *parts: Cell) -> None:
        self._screen.line(styled(time.strftime("%H:%M:%S  "), "dim"), *parts)


async def _first_of(*awaited: asyncio.Future[Any]) -> None:
    await asyncio.wait(awaited, return_when=asyncio.FIRST_COMPLETED)
