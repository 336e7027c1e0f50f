"""What telemetry costs: with a collector that works, one that is down, and one that hangs.

    python -m benchmarks.telemetry [--cases 10000] [--rounds 5] [--only throughput|trouble]

`evaltune eval` runs without Ray against a simulated model on loopback that answers at once, so the
driver is the limit and telemetry weighs the most. Each round runs all arms, in alternating order.
"""

import argparse
import os
import resource
import socket
import statistics
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

from scipy import stats

from tests.support import router
from tests.support.collector import Collector
from tests.support.command import cli
from tests.support.server import ModelServer


class Timing(NamedTuple):
    seconds: float
    cpu: float
    warnings: int


def timed(agent: Path, variables: Mapping[str, str]) -> Timing:
    environment = {name: value for name, value in os.environ.items() if not name.startswith("OTEL_")}
    with tempfile.TemporaryDirectory() as output:
        started, cpu = time.perf_counter(), _children_cpu()
        done = cli("eval", agent, "--workers=0", "-o", output, env=environment | dict(variables))
        seconds = time.perf_counter() - started
    assert done.returncode == 0, done.stderr
    return Timing(seconds, _children_cpu() - cpu, sum(line[:1] != " " for line in done.stderr.splitlines()))


def rounds(agent: Path, arms: Mapping[str, Mapping[str, str]], count: int) -> dict[str, list[Timing]]:
    timings, order = defaultdict(list), [("off", {}), *arms.items()]
    for number in range(count):
        for name, variables in order[:: -1 if number % 2 else 1]:
            timings[name].append(timed(agent, variables))
    return timings


def throughput(agent: Path, cases: int, count: int) -> None:
    with Collector("http") as http, Collector("grpc") as grpc:
        timings = rounds(agent, {"http": http.variables, "grpc": grpc.variables}, count)
    off = timings.pop("off")
    print(f"off: {cases / statistics.fmean(t.seconds for t in off):,.0f} calls/s, start-up included")
    for name, on in timings.items():
        lost = [100 * (1 - a.seconds / b.seconds) for a, b in zip(off, on, strict=True)]
        cpu = [100 * (b.cpu / a.cpu - 1) for a, b in zip(off, on, strict=True)]
        print(f"{name}: throughput lost {_interval(lost)} %, driver CPU added {_interval(cpu)} %")
    sizes: Counter[bytes] = Counter()
    for span in http.spans():
        sizes[span.trace] += span.raw.ByteSize()
    print(f"largest trace: {max(sizes.values()) / 1e6:.2f} MB")


def trouble(agent: Path, count: int) -> None:
    with ExitStack() as stack:
        # Bound and not listening, so that it refuses, and is nobody else's.
        closed = stack.enter_context(socket.socket())
        closed.bind(("127.0.0.1", 0))
        down, arms = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}"}, {}
        for protocol in ("http", "grpc"):
            hanging = stack.enter_context(Collector(protocol, "hang")).variables
            arms |= {f"{protocol}, hangs": hanging, f"{protocol}, down": hanging | down}
        timings = rounds(agent, arms, count)
    off = timings.pop("off")
    for name, on in timings.items():
        added = [b.seconds - a.seconds for a, b in zip(off, on, strict=True)]
        print(f"{name}: adds {_interval(added)} s, and at most {max(t.warnings for t in on)} warning(s)")


def _interval(values: list[float]) -> str:
    return f"{statistics.fmean(values):.1f} ± {stats.t.ppf(0.975, len(values) - 1) * stats.sem(values):.1f}"


def _children_cpu() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["throughput", "trouble"])
    arguments = parser.parse_args()
    print(f"Means of {arguments.rounds} paired rounds, with 95% intervals.")
    with tempfile.TemporaryDirectory() as folder, ModelServer(lambda _: "billing") as server:
        agent = router.agent(server.url, top={"execution": {"parallel_test_cases": 64}})
        if arguments.only != "trouble":
            throughput(router.write_project(Path(folder), agent, arguments.cases), arguments.cases, arguments.rounds)
        if arguments.only != "throughput":
            trouble(router.write_project(Path(folder), agent, 50), arguments.rounds)


if __name__ == "__main__":
    main()
