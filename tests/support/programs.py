"""Prometheus and Chromium, which `.ci/observability` installs."""

import json
import os
import shutil
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import accumulate
from urllib.parse import urlencode
from urllib.request import ProxyHandler, build_opener

import pytest

from tests.support.collector import plain
from tests.support.timing import listening_port


def program(name):
    if not (path := shutil.which(name)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is missing: run .ci/observability")
    return path


@contextmanager
def chromium():
    from playwright.sync_api import sync_playwright

    path = program("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def open_metrics(points):
    """Names OTLP points as Prometheus 3 does by default."""
    series = defaultdict(dict)
    for resource, metric, point in points:
        assert metric.unit == "s" or metric.unit.startswith("{"), "other units get suffixes of their own"
        name = metric.name.replace(".", "_") + "_seconds" * (metric.unit == "s")
        labels = plain(point.attributes) | {
            "job": resource["service.name"],
            "instance": resource["service.instance.id"],
        }
        if metric.HasField("histogram"):
            bounds = zip([*point.explicit_bounds, "+Inf"], accumulate(point.bucket_counts), strict=True)
            samples = [("_bucket", {"le": str(bound)}, count) for bound, count in bounds]
            samples += [("_sum", {}, point.sum), ("_count", {}, point.count)]
        else:
            samples = [("_total" * metric.HasField("sum"), {}, point.as_int or point.as_double)]
        for suffix, more, value in samples:
            written = ",".join(f"{key}={json.dumps(text)}" for key, text in (labels | more).items())
            series[f"{name}{suffix}{{{written}}}"][point.time_unix_nano // 10**6] = value
    lines = [f"{key} {value} {at / 1000}\n" for key, values in series.items() for at, value in sorted(values.items())]
    return "".join(lines) + "# EOF\n"


@contextmanager
def prometheus(points, folder, rules):
    """A server that holds `points` and has loaded `rules`. Gives a function that calls its API."""
    server, tool = program("prometheus"), program("promtool")
    (folder / "points.txt").write_text(open_metrics(points))
    (folder / "config.yaml").write_text(json.dumps({"rule_files": [str(rules)]}))
    load = [tool, "tsdb", "create-blocks-from", "openmetrics", "points.txt", "data"]
    subprocess.run(load, cwd=folder, check=True, capture_output=True)

    def ask(path, **parameters):
        with build_opener(ProxyHandler({})).open(
            f"http://{address}/api/v1/{path}?{urlencode(parameters, doseq=True)}"
        ) as reply:
            return json.load(reply)["data"]

    flags = ["--config.file=config.yaml", "--storage.tsdb.path=data", "--web.listen-address=127.0.0.1:0"]
    with subprocess.Popen([server, *flags, "--log.level=error"], cwd=folder) as process:
        try:
            address = f"127.0.0.1:{listening_port(process)}"
            while process.poll() is None:
                with suppress(OSError):
                    ask("rules")
                    break
                time.sleep(0.05)
            yield ask
        finally:
            process.kill()
