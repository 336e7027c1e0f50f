"""Capped runs of an unchanged three-step program with threads, async calls and kills, against the server's own bill.

python -m benchmarks.program_caps [--runs 200] [--killed 0.25] [--on-ray 0.05]
"""

import argparse
import json
import random
import re
import subprocess
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from evaltune.gateway.ledger import Ledger
from tests.support.command import cli, run_folders, start, wait_until
from tests.support.own_code import numbers, project
from tests.support.pipeline import steps_by_answer
from tests.support.providers import KEY, Fail, ProviderServer, Say
from tests.support.server import CUT

PROGRAM = """
import asyncio
from concurrent.futures import ThreadPoolExecutor
import openai

client, pool = openai.OpenAI(base_url="{url}"), ThreadPoolExecutor(4)
later = openai.AsyncOpenAI(base_url="{url}")

def turns(system, text):
    return [{{"role": "system", "content": system}}, {{"role": "user", "content": text}}]

def draft(text):
    chunks = client.chat.completions.create(model="gpt-4o", messages=turns("Draft an answer.", text), stream=True)
    return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

async def answer(question):
    try:
        plan = await later.responses.create(model="gpt-5-mini", instructions="Make a plan.", input=question)
        drafts = await asyncio.gather(*(asyncio.wrap_future(pool.submit(draft, plan.output_text)) for _ in range(2)))
        messages = turns("Choose the better one.", " ".join(drafts))
        choice = await later.chat.completions.create(model="gpt-4o-mini", messages=messages, max_tokens=900)
        return choice.choices[0].message.content
    except openai.APIError:
        return "Sorry, something went wrong."
"""
STEPS = {"plan": "Make a plan.", "draft": "Draft an answer.", "choose": "Choose the better one."}
CASES = 90


def models(dice: random.Random, *, calm: bool):
    def reply(request):
        case = re.search(r"\d+", request.input)[0]
        if not calm and dice.random() < 0.02:
            return dice.choice([Fail(429), Fail(500), CUT])
        if request.system.startswith("Choose"):
            return Say(f"case {case} {'yes' if 'good' in request.input or int(case) % 2 else 'no'}")
        words = "good " * ("Check" in request.system) + "word " * int(dice.lognormvariate(3, 1))
        return Say(f"case {case} {words}", delay=dice.random() / 50)

    return reply


def one_run(seed: int, killed_share: float, ray_share: float) -> Counter[str]:
    dice = random.Random(seed)
    cap, kills = 10 ** dice.uniform(-2, -0.5), dice.randint(1, 2) * (dice.random() < killed_share)
    workers = 2 * (dice.random() < ray_share)
    with tempfile.TemporaryDirectory() as name, ProviderServer(models(random.Random(seed), calm=not kills)) as server:
        folder = Path(name)
        path = project(
            PROGRAM.format(url=server.endpoint("openai")),
            folder=folder,
            cases=[case | {"ground_truth": f"case {case['input']} yes"} for case in numbers(CASES)],
            steps={step: {"instructions": text} for step, text in STEPS.items()},
            search={
                "seed": seed,
                "candidates": [{"patch": {"steps.draft.instructions": "Draft an answer. Check it."}}],
            },
        )
        (folder / ".env").write_text(f"OPENAI_API_KEY={KEY}\n")
        command = ["run", path, "--workers", workers, "-o", folder / "out", "--max-usd", cap]
        for point in sorted(dice.uniform(0, 0.6 * min(cap, 0.1)) for _ in range(kills)):
            with start(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
                wait_until(lambda: server.usd > point or process.poll() is not None)  # noqa: B023
                process.kill()
        last = cli(*command)
        (run,) = run_folders(folder / "out")
        summary = json.loads((run / "summary.json").read_text()) if last.returncode == 0 else None
        answers = steps_by_answer(folder / "out")
        assert summary or "max_usd was reached" in last.stderr, last.stderr
        with closing(Ledger.read_only(run / "ledger.sqlite")) as ledger:
            reported = summary["usd"] if summary else ledger.total("paid", "open").usd
        exact = abs(reported - server.usd) < 1e-9
        return Counter(
            {
                "runs": 1,
                "killed": bool(kills),
                "on Ray": bool(workers),
                "ended by the cap": not summary or summary["stop_reason"] == "max_usd",
                "ended without a verdict": not summary,
                "model calls": len(server.answered),
                "over the cap": server.usd > cap,
                "calm, and reported exactly": bool(exact and not kills),
                "calm, and not reported exactly": not (exact or kills),
                "killed, and reported less than the bill": bool(kills) and reported < server.usd - 1e-9,
                "answers": len(answers),
                "answers that hold the program's apology": sum("Sorry" in answer for answer in answers),
                "answers with a missing call, or another case's": sum(
                    [reply.split()[:2] for reply in replies] != [answer.split()[:2]] * 4
                    for answer, replies in answers.items()
                ),
            }
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--killed", type=float, default=0.25)
    parser.add_argument("--on-ray", type=float, default=0.05)
    arguments = parser.parse_args()
    total: Counter[str] = Counter()
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.runs):
        total.update(one_run(seed, arguments.killed, arguments.on_ray))
    for what, count in total.items():
        print(f"{count:8,} {what}")


if __name__ == "__main__":
    main()
