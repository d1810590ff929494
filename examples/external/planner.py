"""An A2A agent, built with the stock SDK. It knows nothing of Agent-Reach.

`python examples/external/planner.py 9100` serves it on that port.
"""

import socket
import sys

import uvicorn
from a2a.helpers import get_data_parts, new_data_part, new_task_from_user_message, new_text_part
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill
from starlette.applications import Starlette

HOTELS = {"Oslo": "Fjord View", "Lisbon": "Casa Azul"}


class Planner(AgentExecutor):
    async def execute(self, context, event_queue):
        await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        wish = next(iter(get_data_parts(context.message.parts)), {})
        if wish.get("city") not in HOTELS:
            return await task.requires_input(task.new_agent_message([new_text_part("Which city?")]))
        await task.start_work(task.new_agent_message([new_text_part("comparing hotels")]))
        await task.add_artifact([new_data_part({"hotel": HOTELS[wish["city"]]})])
        return await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


listener = socket.create_server(("127.0.0.1", int(sys.argv[1])))
url = f"http://127.0.0.1:{listener.getsockname()[1]}"
card = AgentCard(
    name="Planner",
    description="Plans trips",
    version="1",
    supported_interfaces=[
        AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")
    ],
    capabilities=AgentCapabilities(streaming=True),
    default_input_modes=["application/json"],
    default_output_modes=["application/json"],
    skills=[AgentSkill(id="plan", name="Plan", description="Choose a hotel", tags=["travel"])],
)
handler = DefaultRequestHandler(Planner(), InMemoryTaskStore(), card)
app = Starlette(routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/"))
print(url, flush=True)
uvicorn.Server(uvicorn.Config(app, log_level="error")).run([listener])
