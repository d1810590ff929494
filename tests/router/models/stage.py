from dataclasses import dataclass

from anthropic import AsyncAnthropic
from openai import AsyncOpenAI

from agent_reach import AgentRuntime, Task

KEY = "sk-the-providers-own-key"
PRICES = {"small": {"input": 10, "output": 50, "cached": 2.5}, "free": {"input": 0}}
COST = 0.012  # of one reply from `small`


@dataclass
class Stage:
    cluster: object
    client: object
    stack: object

    def key(self, token="caller", target="openai"):
        return {"base_url": f"{self.cluster.router_url}/models/{target}", "api_key": token}

    async def serve(self, *handlers, zone=None, **options):
        urls = {"registry": self.cluster.registry_url, "router": self.cluster.router_url}
        agent = AgentRuntime("agent", token="agent", zone=zone, **urls)
        for handler in handlers:
            agent.skill(**options)(handler)
        await self.stack.enter_async_context(agent)

    async def run(self, handler, **task):
        await self.serve(handler)
        return await self.client.submit_task(Task(skill_id=handler.__name__, **task))

    async def calls(self, record):
        events = await self.client.events(record.task_id)
        return [each.data for each in events if each.type == "model_call"]


async def chat(key, prompt="hi", model="small", retries=0, **more):
    async with AsyncOpenAI(**key, max_retries=retries) as llm:
        messages = [{"role": "user", "content": prompt}]
        reply = await llm.chat.completions.create(model=model, messages=messages, **more)
        if more.get("stream"):
            return "".join([each.choices[0].delta.content or "" async for each in reply])
        return reply.choices[0].message.content


async def respond(key, stream):
    async with AsyncOpenAI(**key) as llm:
        reply = await llm.responses.create(model="small", input="hi", stream=stream)
        return (([each async for each in reply])[-1].response if stream else reply).output_text


async def message(key, stream):
    asked = {"model": "small", "max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}
    async with AsyncAnthropic(**key, default_headers={"anthropic-beta": "b1"}) as llm:
        if not stream:
            return (await llm.messages.create(**asked)).content[0].text
        async with llm.messages.stream(**asked) as events:
            return await events.get_final_text()
