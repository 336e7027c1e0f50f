"""How long a simulated search takes when many calls may be in flight, and what it gains.

python -m benchmarks.width [--runs 24] [--real-time]

Time is counted in round trips: every call takes as long. With --real-time, the whole product runs against a loopback
server that takes 250 ms a call, and time is in seconds.
"""

import argparse
import time

import numpy as np

from benchmarks.simulated import search, served
from benchmarks.simulated.figures import Seeds, mean, table
from benchmarks.simulated.world import REPORTED, World
from tests.support.server import ModelServer

_SECONDS_A_CALL = 0.25
# The cases, the calls allowed in flight, and the search's settings.
ROWS = {
    "12,000 calls": (5000, 256, {"budget": {"max_calls": 12_000}}),
    "12,000 calls, width 1": (5000, 256, {"budget": {"max_calls": 12_000}, "textual_phase": {"width": 1}}),
    "raw rule": (300, 32, {"acceptance": {"rule": "raw"}}),
    "1,750 calls": (300, 32, {"budget": {"max_calls": 1750}}),
    "1,750 calls, width 1": (300, 32, {"budget": {"max_calls": 1750}, "textual_phase": {"width": 1}}),
}


def counted(size, in_flight, settings, seed):
    outcome = search.optimize(World(REPORTED["typical"], size, seed), in_flight=in_flight, **settings)
    return outcome.round_trips, outcome.calls / outcome.round_trips, outcome.shipped


def timed(size, in_flight, settings, seed):
    world = World(REPORTED["typical"], size, seed)
    with ModelServer(served.handler(world, delay=_SECONDS_A_CALL)) as server:
        model = {"provider": "openai", "name": "simulated", "endpoint": f"{server.url}/v1"}
        started = time.perf_counter()
        found, gain = served.optimize(world, model, execution={"parallel_test_cases": in_flight}, **settings)
    seconds = time.perf_counter() - started
    return seconds, found["calls"] * _SECONDS_A_CALL / seconds, gain


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=24)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--real-time", action="store_true")
    arguments, seeds, rows = parser.parse_args(), Seeds(1), []
    for name in arguments.rows:
        times, busy, gains = seeds(arguments.runs, timed if arguments.real_time else counted, *ROWS[name], first=1000).T
        rows.append([f"{ROWS[name][0]:,}", ROWS[name][1], name, mean(times, 1), f"{np.mean(busy):.0f}", mean(gains)])
    unit = "seconds" if arguments.real_time else "round trips"
    table(["cases", "allowed in flight", "search", unit, "in flight on average", "true gain"], rows)


if __name__ == "__main__":
    main()
