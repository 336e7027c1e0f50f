"""How soon `evaltune run --workers 0` makes its first call at each provider, and the CPU that a call then takes.

python -m benchmarks.provider_startup [ACCOUNT ...]
"""

import contextlib
import itertools
import sys
import tempfile
import time
from pathlib import Path
from subprocess import DEVNULL

import psutil
import pytest

from benchmarks.simulated.figures import table
from tests.support.command import EVALTUNE
from tests.support.providers.harbour import open_harbour

ACCOUNTS = ("anthropic", "openai-chat", "openai-responses", "openrouter", "gemini", "vertex", "bedrock")
CASES = [{"input": f"Ferry {number} to Oslo", "ground_truth": "Pier 7"} for number in range(1200)]
SEARCH = {"axes": {"textual": [{"path": "instructions.inline"}]}}
# Calls before this one still pay for imports and schemas that are built on first use.
WARM = 200


def at_calls(harbour, numbers, *arguments):
    """The wall and CPU seconds that the command had taken when each of these calls arrived."""

    def answer(_):
        if (number := next(count)) in numbers:
            seen.append((time.perf_counter() - started, sum(process.cpu_times()[:2])))
        if number == numbers[-1]:
            process.kill()
        return "Pier 7"

    count = itertools.count(1)
    harbour.server.handler, seen, started = answer, [], time.perf_counter()
    with psutil.Popen([EVALTUNE, *arguments, "--workers", "0", "--quiet"], stdout=DEVNULL) as process:
        process.wait()
    return seen


def measure(account):
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        pytest.MonkeyPatch.context() as patch,
        open_harbour(account, patch, Path(folder)) as harbour,
    ):
        harbour.write(cases=CASES[:100], search=SEARCH)
        [(wall, cpu)] = at_calls(harbour, [1], "run")
        harbour.write(cases=CASES)
        (_, before), (_, after) = at_calls(harbour, [WARM, len(CASES) - WARM], "eval", "-o", "eval")
    return [account, f"{wall:.1f}", f"{cpu:.1f}", f"{1000 * (after - before) / (len(CASES) - 2 * WARM):.1f}"]


if __name__ == "__main__":
    rows = [measure(account) for account in sys.argv[1:] or ACCOUNTS]
    table(["provider", "seconds to the first call", "of them CPU", "CPU, ms a call"], rows)
