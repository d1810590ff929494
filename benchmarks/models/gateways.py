"""The ways to the provider. Each has a `url`, a `pid`, and `keys` for its callers."""

import asyncio
import contextlib
import os

import yaml

from agent_reach import AgentRuntime, AsyncClient, Hop, Task
from benchmarks.models.provider import INPUT_TOKENS, MODEL
from benchmarks.processes import Deployment
from benchmarks.servers import Server

_PROVIDERS_KEY = "sk-the-stand-in-takes-any-key"
_PRICE = {"input": 2, "output": 8}  # of a million tokens


def deployment(provider_url):
    target = {"id": "llm", "api": "openai", "base_url": f"{provider_url}/v1"}
    return Deployment({"targets": [target | {"secret": _PROVIDERS_KEY, "prices": {"*": _PRICE}}]})


class Direct:
    def __init__(self, provider):
        self.url, self.pid = f"{provider.url}/v1/chat/completions", provider.popen.pid

    @contextlib.asynccontextmanager
    async def keys(self, count):
        yield [_PROVIDERS_KEY] * count


class AgentReach:
    def __init__(self, site, budget=None):
        self.url, self.pid = f"{site.router_url}/models/llm/chat/completions", site.router.popen.pid
        self._site, self._budget = site, budget

    @contextlib.asynccontextmanager
    async def keys(self, count):
        """Each is the token of a running hop. Its task must end with all its calls metered."""
        urls = {"registry": self._site.registry_url, "router": self._site.router_url}
        agent = AgentRuntime("lender", token="", max_concurrency=count, **urls)
        lent, returned = asyncio.Queue(), asyncio.Event()

        @agent.skill(timeout_sec=600)
        async def lend(hop: Hop) -> None:
            lent.put_nowait(hop.model("llm")["api_key"])
            await returned.wait()

        async with agent, AsyncClient(self._site.router_url, token="") as client:
            tasks = (Task(skill_id="lend", budget=self._budget) for _ in range(count))
            ended = asyncio.gather(*map(client.submit_task, tasks))
            try:
                async with asyncio.timeout(60):
                    keys = [await lent.get() for _ in range(count)]
                yield keys
            finally:
                returned.set()
                records = await ended
        for usage in (each.usage for each in records):
            assert usage.input_tokens == INPUT_TOKENS * usage.model_calls > 0, usage
            assert usage.cost and not usage.replayed_calls, usage


class LiteLlm(Server):
    """Set up for speed, with no database. Granian serves it, which is quicker than uvicorn."""

    start_sec = 300
    _KEY = "sk-a-master-key-for-one-run-on-loopback"
    _ENV = (
        "LITELLM_MODE=PRODUCTION",
        "LITELLM_LOG=ERROR",
        "LITELLM_LOCAL_MODEL_COST_MAP=True",
        "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS=True",
    )

    def __init__(self, program, provider_url):
        super().__init__()
        self.url = f"http://127.0.0.1:{self.port}/v1/chat/completions"
        self._program, self._provider_url = os.path.abspath(program), provider_url

    @property
    def pid(self):
        return self.popen.pid

    def prepare(self):
        provider = {"api_base": f"{self._provider_url}/v1", "api_key": _PROVIDERS_KEY}
        params = {"model": f"openai/{MODEL}", **provider}
        config = {
            "model_list": [{"model_name": MODEL, "litellm_params": params}],
            "litellm_settings": {"telemetry": False, "callbacks": [], "num_retries": 0},
            "router_settings": {"routing_strategy": "simple-shuffle"},
            "general_settings": {"master_key": self._KEY, "disable_spend_logs": True},
        }
        (self.dir / "config.yaml").write_text(yaml.safe_dump(config))

    def command(self):
        address = "--host", "127.0.0.1", "--port", str(self.port)
        options = "--config", "config.yaml", "--num_workers", "1", "--run_granian"
        return ["env", *self._ENV, self._program, *address, *options]

    @contextlib.asynccontextmanager
    async def keys(self, count):
        yield [self._KEY] * count
