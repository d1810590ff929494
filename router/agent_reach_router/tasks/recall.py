"""After a takeover, what is needed to find an attempt again at an external agent.

Such an agent keeps no hop tokens. It has its own id for the work, which is on the timeline.
"""

import time

from agent_reach.protocol import codec
from agent_reach_router.journal import task_reads
from agent_reach_router.tasks import routing
from agent_reach_router.tasks.hop_tokens import task_id_of
from agent_reach_router.tasks.store import Store
from agent_reach_router.transports.connector import REMOTE_TASK_ID, Begun

_PAGE = 1000


async def recall(store: Store, hop_token: str) -> Begun | None:
    task_id = task_id_of(hop_token)
    entry = await store.load(task_id)
    if entry.progress.flight is None or not entry.is_flying(hop_token):
        return None
    request = routing.hop_request(entry, entry.progress.flight, time.time())
    seq, more = 0, True
    while more:
        events, more, *_ = await store.journal.read(task_reads.timeline(task_id, seq, _PAGE))
        for _, event in events:
            if (event.type, event.hop, event.attempt) == ("log", request.hop, request.attempt):
                data = codec.from_json(event.data, object)
                if isinstance(data, dict) and REMOTE_TASK_ID in data:
                    return Begun(request, data[REMOTE_TASK_ID])
        seq = events[-1][0] if events else seq
    return None
