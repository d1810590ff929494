"""Every round measures every row once, so that a noisy moment hits a row and its baseline alike."""

import asyncio
import statistics
import time


def compare(rows, rounds, seconds, unit="Per second", digits=0):
    """`rows` maps a name to a function of the seconds to measure for, and its baseline's name."""
    values = {name: [] for name in rows}
    for number in range(rounds + 1):
        for name, (measure, _) in rows.items():
            value = measure(seconds)
            if number:  # the first round warms up
                values[name].append(value)
    print(f"| Work | {unit} | Ratio | Range | To |\n|---|--:|--:|--:|---|")
    for name, (_, baseline) in rows.items():
        line = f"| {name} | {statistics.median(values[name]):,.{digits}f} |"
        if baseline is None:
            print(line, "| | |")
            continue
        ratios = [own / base for own, base in zip(values[name], values[baseline], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(line, f"{statistics.median(ratios):.2f} | {spread} | {baseline} |")
    print(flush=True)


async def closed_loop(call, seconds, callers=64):
    """The seconds that each call took, of those that ended in time. The first ones connect."""
    await asyncio.gather(*(call() for _ in range(callers)))
    took, until = [], time.perf_counter() + seconds

    async def keep_calling():
        began = time.perf_counter()
        while True:
            await call()
            if (ended := time.perf_counter()) > until:
                return
            took.append(ended - began)
            began = ended

    await asyncio.gather(*(keep_calling() for _ in range(callers)))
    return took
