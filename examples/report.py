"""Three agents turn sales figures into a report. The caller makes one call.

Run it with `python examples/report.py`.
"""

import csv
from collections import Counter
from dataclasses import dataclass

from agent_reach import Handoff, Hop, Task
from agent_reach.testing import Cluster

SALES = """\
region,units,price
north,12,30
south,7,30
north,5,80
east,a few,80
east,3,80
"""


@dataclass
class Sale:
    region: str
    revenue: int


def read_sales(text: str) -> Handoff[list[Sale]]:
    """Parse a CSV text. What was left out travels in the context, past the next agent."""
    sales, skipped = [], []
    for line, row in enumerate(csv.DictReader(text.splitlines()), 2):
        try:
            sales.append(Sale(row["region"], int(row["units"]) * int(row["price"])))
        except ValueError:
            skipped.append(f"Line {line} was left out: it has no usable figures.")
    return Handoff(sales, tags=["add_up"], key_facts=skipped)


def add_up(payload: list[Sale]) -> Handoff[dict[str, int]]:
    """Total the revenue of each region."""
    totals = Counter()
    for sale in payload:
        totals[sale.region] += sale.revenue
    best, revenue = totals.most_common(1)[0]
    fact = f"The {best} brings in {revenue / totals.total():.0%} of the revenue."
    return Handoff(dict(totals.most_common()), tags=["write_up"], key_facts=[fact])


def write_up(payload: dict[str, int], hop: Hop) -> str:
    """Set totals out in Markdown."""
    rows = [f"| {region} | {revenue} |" for region, revenue in payload.items()]
    facts = [f"- {fact}" for fact in hop.context["collected"]["key_facts"]]
    table = ["| Region | Revenue |", "|---|---|", *rows]
    return "\n".join([f"# {hop.context['goal']}", "", *table, "", *facts])


with Cluster() as cluster:
    cluster.agent("reader").skill(read_sales)
    cluster.agent("analyst").skill(add_up)
    cluster.agent("writer").skill(write_up)

    task = Task(tags=["read_sales"], payload={"text": SALES}, context={"goal": "Sales by region"})
    result = cluster.client().submit_task(task)

print(" -> ".join(attempt.agent_id for attempt in result.attempts), f"({result.state})\n")
print(result.output)
