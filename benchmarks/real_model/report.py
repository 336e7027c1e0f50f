"""True gains, measured on held-out cases that chose nothing."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.real_model import tasks
from benchmarks.real_model.optimizers import GEPA_STEP
from benchmarks.real_model.server import Client

_RESAMPLES = 10_000


def report(data, out, name, seeds, budgets):
    with ThreadPoolExecutor(len(seeds)) as pool:
        runs = list(pool.map(lambda seed: _marks(out, tasks.load(data, name, seed), budgets), seeds))
    rows = {row: np.array([run[row] for run in runs]) for row in runs[0] if all(row in run for run in runs)}
    first = rows.pop("first draft")
    print(f"{name}: the first draft gets {first.mean():.1%} of {first.shape[1]} held-out cases.\n")
    print("| | gain by seed | mean (90% interval) |\n|---|---|---|")
    for row, marks in rows.items():
        print(f"| {row} | {_summary(marks - first)} |")
    for ours in (row for row in rows if row.startswith("evaltune")):
        for theirs in (row for row in rows if row.startswith("GEPA")):
            print(f"| {ours} minus {theirs} | {_summary(rows[ours] - rows[theirs])} |")


def _marks(out, task, budgets):
    """For each row of the table, 1 for each held-out case that its instructions get right."""
    texts = {"first draft": task.first_draft}
    for calls in budgets:
        if (file := out / f"evaltune-{task.name}-{task.seed}-{calls}.json").exists():
            found = json.loads(file.read_text())
            texts |= {f"evaltune, {calls} calls, {kind}": found[kind] for kind in ("shipped", "lead")}
        if (file := out / f"gepa-{task.name}-{task.seed}.json").exists():
            best = {int(spent): text for spent, text in json.loads(file.read_text()).items()}
            if max(best) + GEPA_STEP > calls:
                texts[f"GEPA, {calls} calls"] = best[max(spent for spent in best if spent <= calls)]
    client = Client(out, task, f"report-{task.name}")
    return {
        row: [float(client.answer(text, question) == label) for question, label in task.held_out]
        for row, text in texts.items()
    }


def _summary(gains):
    """The interval resamples both seeds and cases. With three seeds it is still too narrow."""
    chance, (seeds, cases) = np.random.default_rng(0), gains.shape
    means = [gains[chance.choice(seeds, seeds)][:, chance.choice(cases, cases)].mean() for _ in range(_RESAMPLES)]
    low, high = 100 * np.quantile(means, [0.05, 0.95])
    by_seed = ", ".join(f"{gain:+.1f}" for gain in 100 * gains.mean(axis=1))
    return f"{by_seed} | {100 * gains.mean():+.1f} ({low:+.1f} to {high:+.1f})"
