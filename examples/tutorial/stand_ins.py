"""Stand-ins for a model and a REST API, so that the tutorial and the how-tos need no key.

Run it with `python examples/tutorial/stand_ins.py`. It listens at 127.0.0.1:9000, or at `PORT`,
and prints each request: that is how you see what really left the gateway.
"""

import itertools
import json
import os
import re

from aiohttp import web

ids = itertools.count(1)


async def model(request):
    """OpenAI's chat completions. It grants any sum in euros that it is told of, or else echoes."""
    prompt = (await request.json())["messages"][-1]["content"]
    print("model asked", flush=True)
    euros = re.search(r"(\d+) EUR", prompt)
    content = json.dumps({"amount": int(euros[1])}) if euros else f"You said: {prompt}"
    message = {"role": "assistant", "content": content}
    usage = {"prompt_tokens": 1000, "completion_tokens": 100}
    return web.json_response({"choices": [{"message": message}], "usage": usage})


async def api(request):
    """Takes anything, and answers with its fields and a new id."""
    body = await request.text()
    print(request.method, request.path, body, flush=True)
    return web.json_response({"id": next(ids), **json.loads(body or "{}")})


app = web.Application()
app.add_routes([web.post("/v1/chat/completions", model), web.route("*", "/{path:.*}", api)])
web.run_app(app, host="127.0.0.1", port=int(os.environ.get("PORT", 9000)), print=None)
