"""Means and shares with their uncertainty, and a pool of processes to get them."""

import atexit
import math
import os
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
from scipy.stats import binomtest


def mean(values, scale=100):
    """With its standard error."""
    return f"{scale * np.mean(values):.1f} ± {scale * np.std(values, ddof=1) / math.sqrt(len(values)):.1f}"


def share(flags):
    """With its 95% interval."""
    if not len(flags):
        return "no runs"
    low, high = binomtest(int(sum(flags)), len(flags)).proportion_ci(method="wilson")
    return f"{np.mean(flags):.1%} ({100 * low:.1f}–{100 * high:.1f})"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    print("\n".join(f"| {' | '.join(map(str, line))} |" for line in lines), end="\n\n", flush=True)


def stored(folder, name, compute):
    """A peer's results do not change with evaltune, so a `folder` may keep them."""
    if not folder:
        return compute()
    if not (path := folder / f"{name}.npy").exists():
        np.save(path, compute())
    return np.load(path)


class Seeds:
    """Runs a function once for each seed, on all cores."""

    def __init__(self, processes=None):
        os.environ["OPENBLAS_NUM_THREADS"] = "1"
        self._pool = ProcessPoolExecutor(processes)
        atexit.register(self._pool.shutdown)

    def __call__(self, count, function, *arguments, first=0):
        """An array with one row for each seed."""
        seeds = range(first, first + count)
        return np.array(list(self._pool.map(partial(function, *arguments), seeds, chunksize=max(1, count // 48))))
