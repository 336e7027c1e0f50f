"""How long report.html takes to build and to open in Chromium, for a run on a large suite.

    python -m benchmarks.report [--cases 100000] [--screenshot docs/report.png]

The model is simulated. A run scores only samples of a large suite, so its files are then padded with
copies until every case has a row and there are `--trials` trials: the most that a report could face.
"""

import argparse
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import orjson

import evaltune
from evaltune.report.run_folder import EVENTS, PAIRS, RunFolder
from tests.support import desk, router
from tests.support.programs import chromium
from tests.support.server import ModelServer

OPENINGS = 5
PAINTED = "new Promise(done => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def measure(label: str, folder: Path) -> None:
    started = time.perf_counter()
    path = evaltune.build_report(folder)
    built, requests, times = time.perf_counter() - started, [], []
    with chromium() as browser:
        for _ in range(OPENINGS):
            page = browser.new_page()
            page.on("request", lambda request: requests.append(request.url))
            page.goto(path.as_uri())
            times.append(page.evaluate(PAINTED) / 1000)
            page.close()
    print(
        f"{label}: {path.stat().st_size / 1e3:,.0f} kB, built in {built:.1f} s, opens in "
        f"{statistics.median(times):.2f} s (median of {OPENINGS}, {min(times):.2f} to {max(times):.2f}), "
        f"{sum(url != path.as_uri() for url in requests)} other requests"
    )


def pad(folder: RunFolder, cases: int, trials: int) -> None:
    pairs, events = folder.read_rows(PAIRS), folder.read_rows(EVENTS)
    logged = [event for event in events if event["event"] == "trial"]
    for number, trial in zip(range(len(logged) + 1, trials + 1), itertools.cycle(logged)):
        events += [trial | {"event": name, "trial_id": number} for name in ("trial_started", "trial")]
    for name, rows in ((EVENTS, events), (PAIRS, itertools.islice(itertools.cycle(pairs), cases))):
        folder.write(name, b"".join(orjson.dumps(row) + b"\n" for row in rows))


def photograph(folder: Path, picture: Path) -> None:
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 1000, "height": 800})
        page.goto((folder / "report.html").as_uri())
        height = page.evaluate("document.querySelector('#knobs').offsetTop") - 8
        page.screenshot(path=picture, full_page=True, clip={"x": 0, "y": 0, "width": 1000, "height": height})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=100_000)
    parser.add_argument("--trials", type=int, default=500)
    parser.add_argument("--screenshot", type=Path, help="save the top of the page here, and measure nothing")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, ModelServer(desk.desk) as server:
        agent = desk.agent(server.url, budget={"max_calls": 3000})
        if arguments.screenshot:
            agent["evaluations"]["metrics"] = desk.METRICS[:2]
        path = router.write_project(Path(folder), agent, desk.tickets(arguments.cases))
        run = evaltune.optimize(path, workers=0, output_dir=Path(folder, "results")).folder
        if arguments.screenshot:
            photograph(run, arguments.screenshot)
            return
        measure(f"a run on {arguments.cases:,} cases", run)
        pad(RunFolder(run), arguments.cases, arguments.trials)
        measure(f"padded to {arguments.cases:,} scored cases and {arguments.trials:,} trials", run)


if __name__ == "__main__":
    main()
