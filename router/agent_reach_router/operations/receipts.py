"""Which question a message was for, where a protocol's message names only the task.

Without that, a message that is sent again would answer the next question. A receipt is `completed`
if its answer was taken, and is then committed with it. It is `failed` if the answer did not fit.
"""

from agent_reach_router.journal.script import Script, Sql
from agent_reach_router.operations import table
from agent_reach_router.operations.operation import Operation

_MAX_REFUSED = 100  # that are remembered for one question


def scope_of(task_id: str) -> str:
    return f"receipts {task_id}"


def add_refused(receipt: Operation) -> Script[None]:
    [(count,)] = yield Sql(
        "SELECT count(*) FROM operations WHERE ref = ? AND kind = 'receipt'", (receipt.ref,)
    )
    if count < _MAX_REFUSED and not (yield from table.find(receipt.scope, receipt.key)):
        yield from table.put([table.row_of(receipt)])
