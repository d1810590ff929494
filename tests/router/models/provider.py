"""A stand-in for OpenAI and Anthropic that words every reply differently."""

import asyncio
import json

from aiohttp import web

INPUT, OUTPUT, CACHED = 1000, 100, 400


def events(*documents):
    return [
        f"event: {each['type']}\ndata: {json.dumps(each)}\n\n".encode()
        if "type" in each
        else f"data: {json.dumps(each)}\n\n".encode()
        for each in documents
    ]


class Provider:
    """`script` holds handlers that take the place of the next replies."""

    def __init__(self):
        self.requests, self.script, self.url = [], [], ""
        self.gate = asyncio.Event()
        self.gate.set()
        self.app = web.Application(client_max_size=2**27)
        self.app.router.add_route("*", "/v1/{path:.*}", self._handle)

    async def _handle(self, request):
        data = await request.read()
        self.requests.append((request, data))
        text = f"reply {len(self.requests)}"
        scripted = self.script.pop(0) if self.script else None
        await self.gate.wait()
        if scripted:
            return await scripted(request)
        path = request.match_info["path"].replace("/", "_")
        whole, stream = getattr(self, path)(json.loads(data or b"{}"), text)
        return await streamed(request, stream) if stream else web.json_response(whole)

    def models(self, body, text):
        return {"object": "list", "data": [{"id": "small", "object": "model"}]}, None

    def embeddings(self, body, text):
        usage = {"prompt_tokens": INPUT, "total_tokens": INPUT}
        return {"data": [{"index": 0, "embedding": [len(self.requests)]}], "usage": usage}, None

    def chat_completions(self, body, text):
        usage = {"prompt_tokens": INPUT, "completion_tokens": OUTPUT}
        usage |= {"prompt_tokens_details": {"cached_tokens": CACHED}}
        head = {"id": text, "model": body["model"]}
        choice = {"index": 0, "finish_reason": "stop"}
        message = {"role": "assistant", "content": text}
        chunks = [{"index": 0, "delta": {"content": each}} for each in text.partition(" ")]
        chunks = [head | {"choices": [each]} for each in [*chunks, choice | {"delta": {}}]]
        if body.get("stream_options", {}).get("include_usage"):
            chunks.append(head | {"choices": [], "usage": usage})
        stream = body.get("stream") and [*events(*chunks), b"data: [DONE]\n\n"]
        return head | {"choices": [choice | {"message": message}], "usage": usage}, stream

    def responses(self, body, text):
        usage = {"input_tokens": INPUT, "output_tokens": OUTPUT}
        usage |= {"input_tokens_details": {"cached_tokens": CACHED}}
        content = [{"type": "output_text", "text": text}]
        whole = {"id": text, "error": None, "output": [{"type": "message", "content": content}]}
        stream = events(
            {"type": "response.created", "response": whole | {"usage": None}},
            {"type": "response.output_text.delta", "delta": text},
            {"type": "response.completed", "response": whole | {"usage": usage}},
        )
        return whole | {"usage": usage}, body.get("stream") and stream

    def messages(self, body, text):
        usage = {"input_tokens": INPUT - CACHED, "cache_read_input_tokens": CACHED}
        head, block = {"id": text, "type": "message", "role": "assistant"}, {"type": "text"}
        first = head | {"content": [], "usage": usage | {"output_tokens": 1}}
        delta = {"type": "text_delta", "text": text}
        stream = events(
            {"type": "message_start", "message": first},
            {"type": "content_block_start", "index": 0, "content_block": block | {"text": ""}},
            {"type": "content_block_delta", "index": 0, "delta": delta},
            {"type": "message_delta", "delta": {}, "usage": {"output_tokens": OUTPUT}},
            {"type": "message_stop"},
        )
        whole = {"content": [block | {"text": text}], "usage": usage | {"output_tokens": OUTPUT}}
        return head | whole, body.get("stream") and stream


async def streamed(request, pieces, *, breaks=False):
    response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
    await response.prepare(request)
    for piece in pieces:
        await (piece() if callable(piece) else response.write(piece))
    if breaks:
        await asyncio.sleep(0.05)
        request.transport.abort()
    return response


def refusing(status, text="no", **headers):
    async def refuse(request):
        return web.json_response({"error": {"message": text}}, status=status, headers=headers)

    return refuse
