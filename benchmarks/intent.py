"""Intents through `/v1/route`: how often they find the right skill, and how long that takes.

DATA is a folder of JSON Lines files, with a `text` and a `label` in each line. `examples.jsonl`
gives the skills; the queries are in another file, where a label that is no skill's means that none
should be chosen. With `--fleets`, many small fleets are drawn from the skills, and the queries for
the other skills are their strays.
"""

import argparse
import asyncio
import functools
import json
import random
import statistics
import time
from collections import defaultdict
from pathlib import Path

import aiohttp

from agent_reach import Client, Router, Task
from agent_reach_hosting.settings.placement import IntentSettings
from agent_reach_router.placement.intent.index import Index
from agent_reach_router.placement.member import Profile
from benchmarks.load import rate
from benchmarks.processes import Deployment, wait_until

TAGGED = {"tags": ["echo"], "payload": {"text": "hello"}}
# How many texts a skill may have beside its id. To a matcher, a description is one such text.
KNOWN_BY = {"5 examples": [5], "A description": [1], "Id alone": [0], "Mixed": [0, 1, 5, 10]}
SIZES = [1, 2, 3, 5, 20, 150]
STRAYS_PER_FLEET = 100


def read(path):
    lines = path.read_text(encoding="utf-8-sig").split("\n")
    return [(row["text"], row["label"]) for row in map(json.loads, filter(str.strip, lines))]


def deployment(**intent):
    """Nothing heartbeats for these skills, so the TTL is long."""
    return Deployment({"registry": {"ttl_sec": 86400}, "router": {"intent": intent}})


async def register(product, skills):
    """Agents that only stand in the catalog. The registry answers the router's checks."""
    async with aiohttp.ClientSession(raise_for_status=True) as session:
        for number, (skill_id, examples) in enumerate(skills.items()):
            schemas = {"input_schema": {}, "output_schema": {}}
            manifest = {
                "agent_id": f"agent-{number}",
                "skills": [{"skill_id": skill_id, "examples": examples, **schemas}],
                "runtime": {"endpoint": product.registry_url, "heartbeat_interval_sec": 28800},
            }
            async with session.post(f"{product.registry_url}/v1/agents", json=manifest):
                pass


async def route_each(product, tasks):
    """One at a time. Gives the skills chosen, and the milliseconds that each took."""
    chosen, took_ms = [], []
    async with Router(product.router_url, token="") as router:
        for task in tasks:
            began = time.perf_counter()
            chosen.append((await router.route(task)).skill_id)
            took_ms.append(1000 * (time.perf_counter() - began))
    return chosen, took_ms


def share(outcomes):
    return f"{statistics.mean(outcomes):.1%}" if outcomes else "-"


def accuracy(skills, queries, options):
    print("| Matcher | Threshold | Right skill | Wrong skill | Out of scope, turned away |")
    print("|---|---|--:|--:|--:|")
    for matcher in options.matchers:
        for threshold in ({"threshold": 0}, {}):
            with deployment(matcher=matcher, **threshold) as product:
                asyncio.run(register(product, skills))
                tasks = [Task(intent=text) for text, _ in queries]
                chosen, _ = asyncio.run(route_each(product, tasks))
            pairs = [(label, got) for (_, label), got in zip(queries, chosen, strict=True)]
            right = share([got == label for label, got in pairs if label in skills])
            wrong = share([got not in (label, None) for label, got in pairs if label in skills])
            refused = share([got is None for label, got in pairs if label not in skills])
            name = "0" if threshold else "default"
            print(f"| `{matcher}` | {name} | {right} | {wrong} | {refused} |", flush=True)


def random_fleets(skills, size, text_counts, options):
    """Each round deals out all the skills, so that each counts as often as any other."""
    draw = random.Random(options.seed)

    def profile(skill_id):
        texts = skills[skill_id]
        chosen = draw.sample(texts, min(draw.choice(text_counts), len(texts)))
        return Profile(skill_id, "", tuple(chosen), ())

    for _ in range(options.deals):
        deck = draw.sample(sorted(skills), len(skills))
        for at in range(0, len(deck) - size + 1, size):
            yield frozenset(map(profile, deck[at : at + size]))


async def right_and_strays(index, settings, fleets, queries):
    """The shares of the fleets' own queries that find their skill, and of strays that find any."""
    draw, right, accepted = random.Random(0), [], []

    async def choice(text, fleet):
        ranking, threshold = await index.rank(text, fleet, settings)
        best = next(ranking)
        return best.profile.skill_id if best.score >= threshold else None

    for fleet in fleets:
        ids = {each.skill_id for each in fleet}
        right += [await choice(text, fleet) == label for text, label in queries if label in ids]
        strays = [text for text, label in queries if label not in ids]
        for text in draw.sample(strays, min(len(strays), STRAYS_PER_FLEET)):
            accepted.append(await choice(text, fleet) is not None)
    return f"{share(right)} / {share(accepted)}"


def by_fleet_size(skills, queries, options):
    """It asks the router's index directly: a deployment for each fleet would take hours."""
    if "embedding" in options.matchers:
        from agent_reach_router.placement.intent.encoder import Encoder

        Encoder.encode = functools.cache(Encoder.encode)
    sizes = [size for size in options.sizes if size <= len(skills)]
    print(f"| Matcher | Known by | {' | '.join(map(str, sizes))} |")
    print(f"|---|---|{'--:|' * len(sizes)}")
    for matcher in options.matchers:
        settings = IntentSettings(matcher=matcher)
        index = Index(settings)
        for name, text_counts in KNOWN_BY.items():
            drawn = (random_fleets(skills, size, text_counts, options) for size in sizes)
            cells = [asyncio.run(right_and_strays(index, settings, f, queries)) for f in drawn]
            print(f"| `{matcher}` | {name} | {' | '.join(cells)} |", flush=True)


def padded(skills, count):
    """The skills, and made-up ones whose examples are spliced from halves of the real ones."""
    pick = random.Random(0).choice
    texts = [text for examples in skills.values() for text in examples]

    def spliced():
        head, tail = pick(texts), pick(texts)
        return head[: len(head) // 2] + tail[len(tail) // 2 :]

    more = {f"made_up_{n}": [spliced() for _ in range(10)] for n in range(count - len(skills))}
    return dict(list(skills.items())[:count]) | more


def speed(skills, queries, options):
    """A match is what an intent adds to a round trip by `skill_id`, its catch-up included."""
    skills = padded(skills, options.skills)
    intents = [Task(intent=text) for text, _ in random.Random(0).choices(queries, k=300)]
    named = [Task(skill_id=next(iter(skills)))] * len(intents)
    print("| Matcher | First intent, s | Match, ms | p99, ms | Tagged tasks/s | To `none` |")
    print("|---|--:|--:|--:|--:|--:|")
    for matcher in options.matchers:
        with deployment(matcher="none") as baseline, deployment(matcher=matcher) as product:
            for each in (baseline, product):
                asyncio.run(register(each, skills))
                each.python("-m", "benchmarks.echoes", "agent")
                with Client(each.router_url, token="") as client:
                    wait_until(lambda: client.submit_task(Task(**TAGGED)).state == "succeeded")
            _, [first_ms] = asyncio.run(route_each(product, intents[:1]))
            floor_ms = statistics.median(asyncio.run(route_each(product, named))[1])
            match_ms = [each - floor_ms for each in asyncio.run(route_each(product, intents))[1]]
            rounds = [
                [tagged_rate(each, options.seconds) for each in (product, baseline)]
                for _ in range(options.rounds)
            ]
        cells = (
            f"{first_ms / 1000:.1f}",
            f"{statistics.median(match_ms):.1f}",
            f"{statistics.quantiles(match_ms, n=100)[-1]:.1f}",
            f"{statistics.median(own for own, _ in rounds):,.0f}",
            f"{statistics.median(own / base for own, base in rounds):.2f}",
        )
        print(f"| `{matcher}` | {' | '.join(cells)} |", flush=True)


def tagged_rate(product, seconds):
    return asyncio.run(rate(f"{product.router_url}/v1/tasks", TAGGED, b'"succeeded"', seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("--queries", default="validation.jsonl", help="a file in DATA")
    parser.add_argument("--matchers", nargs="+", default=["lexical", "embedding"])
    parser.add_argument("--examples", type=int, help="use only so many of each skill's")
    parser.set_defaults(measure=accuracy)
    instead = functools.partial(parser.add_argument, dest="measure", action="store_const")
    instead("--fleets", const=by_fleet_size, help="measure random fleets, not the whole one")
    parser.add_argument("--sizes", type=int, nargs="+", default=SIZES, help="for --fleets")
    parser.add_argument("--deals", type=int, default=4, help="of all the skills, for --fleets")
    parser.add_argument("--seed", type=int, default=1, help="for --fleets")
    instead("--speed", const=speed, help="measure time, not accuracy")
    parser.add_argument("--skills", type=int, default=1000, help="for --speed")
    parser.add_argument("--rounds", type=int, default=9, help="for --speed")
    parser.add_argument("--seconds", type=float, default=1.5, help="for --speed")
    options = parser.parse_args()
    examples = defaultdict(list)
    for text, label in read(options.data / "examples.jsonl"):
        examples[label].append(text)
    skills = {label: texts[: options.examples] for label, texts in examples.items()}
    options.measure(skills, read(options.data / options.queries), options)


if __name__ == "__main__":
    main()
