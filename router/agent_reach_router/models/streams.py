"""Reading a reply as it passes: what it has used, and whether it is whole.

A stream is passed on in blocks of whole events, and only the few that may say something of either
are decoded.
"""

import contextlib
import re
import zlib
from typing import Any

import msgspec

from agent_reach.net.http import TooLarge
from agent_reach_hosting.settings.targets import REDACTED, Target
from agent_reach_router.models import apis
from agent_reach_router.models.apis import ModelRequest, Tokens

_EVENT_ENDS = b"\n\n", b"\n\r\n", b"\r\r"
_AFTER_EVENT = re.compile(rb"(?<=\n\n)|(?<=\n\r\n)|(?<=\r\r)")
_TELLING = re.compile(
    rb'"usage":\s*\{|"(?:finish_reason|error)":\s*["{]|\[DONE\]'
    rb'|"(?:message_stop|error|response\.(?:completed|incomplete|failed))"'
)
_LAST_EVENTS = "message_stop", "response.completed", "response.incomplete"
_FAILURES = "error", "response.failed"
# A local server's key may be a word such as `ollama`, which a model may well say.
_SHORTEST_KEY_IN_OUTPUT = 16


def without_secrets(data: bytes, target: Target, *, is_output: bool) -> bytes:
    for secret in target.secrets:
        if not is_output:
            data = re.sub("".join(map(_any_spelling, secret)).encode(), REDACTED.encode(), data)
        elif len(secret) >= _SHORTEST_KEY_IN_OUTPUT:
            data = data.replace(secret.encode(), REDACTED.encode())
    return data


def _any_spelling(char: str) -> str:
    """Some JSON encoders escape the `/`, `+` or `=` of a key."""
    return rf"(?:\\?{re.escape(char)}|\\u(?i:{ord(char):04x}))" if not char.isalnum() else char


class Reading:
    """Of one 2xx reply."""

    def __init__(self, target: Target, request: ModelRequest, *, keeps: bool) -> None:
        self.model = ""  # as the provider names it
        self.has_ended = False  # its last event has come, and is held back
        self._target = target
        self._hides_usage = request.hides_usage
        self._usage: dict[str, Any] = {}
        self._open_choices = request.choices
        self._estimate = request.estimate
        self._is_finished = self._has_failed = False
        self._unsent = bytearray()
        self._size = 0
        # With zlib's defaults, each open stream would take 256 kB.
        self._packer = zlib.compressobj(1, wbits=12, memLevel=4) if keeps else None
        self._packed = bytearray()

    @property
    def is_whole(self) -> bool:
        return self._is_finished and not self._has_failed

    @property
    def has_counted(self) -> bool:
        """Anthropic's streams open with a count that lacks nearly all of the output."""
        return self._is_finished or self._target.api == "openai"

    @property
    def tokens(self) -> Tokens | None:
        return apis.tokens_in(self._usage, self._target.api)

    @property
    def estimate(self) -> Tokens:
        """A provider that reports a failure has stopped. One that is cut off may go on."""
        if not self._has_failed:
            return self._estimate
        output = min(self._estimate.output, apis.most_tokens_in(self._size))
        return self._estimate._replace(output=output)

    def whole(self, body: bytes) -> bytes:
        """For a reply that is no stream."""
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(document := msgspec.json.decode(body), dict):
                self._is_finished = True
                self._learn(document)
        return self._pass(body)

    def feed(self, data: bytes) -> bytes:
        """Returns what may be passed on now."""
        unsent, start = self._unsent, max(len(self._unsent) - 2, 0)
        unsent += data
        ends = [at + len(end) for end in _EVENT_ENDS if (at := unsent.rfind(end, start)) >= 0]
        if not ends:
            if len(unsent) > self._target.max_reply_bytes:
                raise TooLarge
            return b""
        block = bytes(unsent[: max(ends)])
        del unsent[: len(block)]
        return self._pass(self._sift(block) if _TELLING.search(block) else block)

    def rest(self) -> bytes:
        """What was held back, and any last event that lacks its blank line."""
        block, self._unsent = bytes(self._unsent), bytearray()
        block = block if self.has_ended else self._sift(block) + self._unsent
        return self._pass(block)

    def packed(self) -> bytes | None:
        """All that was passed on, if it is fit to keep."""
        return (
            bytes(self._packed + self._packer.flush()) if self._packer and self.is_whole else None
        )

    def _sift(self, block: bytes) -> bytes:
        passed, events = [], _AFTER_EVENT.split(block)
        for index, event in enumerate(events):
            is_wanted = not _TELLING.search(event) or self._read_event(event)
            if self.has_ended:
                self._unsent[:0] = b"".join(events[index:])
                break
            passed += [event] if is_wanted else []
        return b"".join(passed)

    def _read_event(self, event: bytes) -> bool:
        """Says whether the client is to get it."""
        data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
        if data.strip() == b"[DONE]":
            self.has_ended = self._is_finished = True
        try:
            document = msgspec.json.decode(data, type=dict[str, Any])
        except (ValueError, RecursionError):
            return True
        for part in (document, document.get("message"), document.get("response")):
            if isinstance(part, dict):
                self._learn(part)
        choices, kind = document.get("choices"), document.get("type")
        self._has_failed |= kind in _FAILURES
        self.has_ended = kind in _LAST_EVENTS
        for each in choices if isinstance(choices, list) else ():
            self._open_choices -= bool(isinstance(each, dict) and each.get("finish_reason"))
        self._is_finished |= self.has_ended or self._open_choices <= 0  # some send no [DONE]
        return not (self._hides_usage and document.get("usage") and not choices)

    def _learn(self, document: dict[str, Any]) -> None:
        self._has_failed |= bool(document.get("error"))
        if isinstance(model := document.get("model"), str):
            self.model = model[:256]
        if isinstance(usage := document.get("usage"), dict):
            self._usage |= {name: value for name, value in usage.items() if value}

    def _pass(self, data: bytes) -> bytes:
        data = without_secrets(data, self._target, is_output=not self._has_failed)
        self._size += len(data)
        if self._size > self._target.max_reply_bytes:
            self._packer, self._packed = None, bytearray()
        if self._packer:
            self._packed += self._packer.compress(data)
        return data
