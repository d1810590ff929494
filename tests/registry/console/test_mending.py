"""What the pages tell an operator who is putting things right."""

import re

from agent_reach import Task
from tests.registry.console.test_browser import complaints, page, tab, visit

__all__ = ["complaints", "page", "tab"]


def test_a_dead_letter_says_that_its_task_was_cancelled(page, office):
    task = office.client.submit_task(Task(tags=["absent"], on_unrouted="wait"), wait=0)
    office.outside.is_down = True
    params = {"to": "customer@example.com", "subject": "Refunded"}
    call = office.client.reach("mail", "send", params, task_id=task.task_id, check=False)
    office.client.cancel(task.task_id)

    for address in ("/inbox", f"/calls/{call.call_id}"):
        visit(page, office, address)
        said = page.locator(f"#dead-{call.call_id} .fates.warn").inner_text()
        assert re.match("Its task: cancelled. Retry this call only if", said)


def test_the_only_caller_of_a_busy_end_user_need_not_be_named(page, office):
    for _ in range(51):
        office.client.submit_task(Task(tags=["absent"], on_behalf_of="kim"))

    visit(page, office, "/confirm/erasure?on_behalf_of=kim&identity_id=")

    assert "51 tasks that portal has run" in page.locator("#extent").inner_text()
