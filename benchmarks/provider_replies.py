"""Whether the product reads real providers' replies as they were meant.

python -m benchmarks.provider_replies PATH

PATH holds recorded exchanges, one a line of a .jsonl file: `name`, `path`, `request`, `status` and `reply`, which is
a string for an event stream. A loopback server returns each reply to the product's own client. Then each one goes
through the readers of the recording proxy. It exits with 1 if any disagrees with `provider_recordings`.
"""

import argparse
import asyncio
import json
import math
import sys
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

from aiohttp import web

from benchmarks.provider_recordings import Reading, recordings
from benchmarks.simulated.figures import table
from evaltune.models.calls import UNMETERED, CallError, Fault, Reply, WorkerContext
from evaltune.models.catalog import Catalog
from evaltune.models.chat import Message, Prompt, ToolOffer
from evaltune.models.prices import Tariff
from evaltune.models.wire import format_at
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.schema.model import ModelSpec
from tests.support.server import ModelServer

AGENT = """
name: replay
model: {provider: ollama, name: none}
instructions: {inline: Answer.}
test_cases: [{input: Hello., ground_truth: Hello.}]
evaluations: {metrics: [{type: standard, metric: equality}]}
"""
FAILURES = {
    Fault.REJECTED: "rejected",
    Fault.THROTTLED: "throttled",
    Fault.ERROR_REPLY: "error in the reply",
    Fault.CUT: "no answer",
}
FIELDS = {
    "text": "text",
    "tool_calls": "tool calls",
    "stop": "stop reason",
    "tokens": "tokens",
    "usd": "stated cost",
    "failure": "kind of failure",
}


class Replayer(ModelServer):
    """Answers any request with `recording`."""

    def __init__(self):
        super().__init__(routes=[web.post("/{path:.*}", self._replay)])
        self.recording = None

    async def _replay(self, _):
        kind = "text/plain" if isinstance(self.recording.reply, str) else "application/json"
        return web.Response(text=self.recording.body, status=self.recording.status, content_type=kind)


class OneAttempt:
    """A `Caller` with no gateway behind it, so that a failure shows as it is."""

    def __init__(self, connection):
        self.connection, self.value = connection, None

    async def call(self, call):
        self.value = await self.connection.send(call.payload, 0)
        call.service.check(call.payload, self.value, None)
        return Reply(self.value, bill=call.service.bill(self.value))


async def by_client(recording, server, file):
    server.recording = recording
    block = {"provider": recording.provider, "name": recording.model, "endpoint": server.url, "api_key": "made-up"}
    block |= {"api": "responses"} if recording.api == "responses" else {}
    model = Catalog(file).model(ModelSpec.model_validate(block))
    offers = [ToolOffer(name, "", {"type": "object"}) for name in dict(recording.reading().tool_calls)]
    caller = OneAttempt(await model.api.open(WorkerContext({}, {})))
    try:
        answer = await model.complete(caller, Prompt("", [Message("user", "Hello.")], tools=offers), "agent")
    except CallError as error:
        return Reading(failure=FAILURES.get(error.fault, error.fault.value))
    finally:
        await caller.connection.aclose()
    return Reading(
        answer.text,
        tuple((call.name, call.arguments) for call in answer.tool_requests),
        answer.failure.kind if answer.failure else "length" if answer.cut_off else "end",
        None if UNMETERED in caller.value else tuple(answer.bill.usage),
        answer.bill.usd,
    )


def by_proxy(recording):
    """The proxy tells a cut-off from any other stop. The user's program gets the reply, and sees a refusal itself."""
    wire = format_at(recording.path)
    try:
        reply = wire.parsed(recording.body)
        if wire.error(reply):
            return Reading(failure="error in the reply")
        said = wire.said(reply)
    except (ValueError, LookupError):
        return Reading(failure="no answer")
    calls = (call.removesuffix(")").partition("(") for call in said.tool_calls)
    metering = wire.metering(reply)
    bill = metering and Tariff(recording.provider, recording.model).bill_for(metering)
    return Reading(
        said.text,
        tuple((name, json.loads(arguments or "{}")) for name, _, arguments in calls),
        "length" if said.cut_off else "end",
        *((tuple(bill.usage), bill.usd) if bill else ()),
    )


def left_out(recording, of_proxy):
    if not recording.api:
        compacts = recording.path.endswith("compact")
        return "compacts a conversation: no call to a model for an answer" if compacts else "only counts tokens"
    if recording.request.get("background") and not recording.events:
        return "only queues a call in the background"
    if of_proxy:
        return "an HTTP error, which goes to the program as it is" if recording.status != 200 else None
    return "a stream, which the clients never ask for" if recording.events else None


class Tally:
    def __init__(self):
        # By provider and API, then by field: whether each recording agreed.
        self.rows, self.left_out, self.faults = defaultdict(lambda: defaultdict(list)), Counter(), []

    def add(self, recording, wanted, found):
        fields = ["failure"] if wanted.failure or found.failure else ["text", "tool_calls", "stop", "tokens"]
        agreed = {field: getattr(wanted, field) == getattr(found, field) for field in fields}
        if wanted.usd is not None:
            agreed["usd"] = found.usd is not None and math.isclose(wanted.usd, found.usd)
        for field in (field for field, same in agreed.items() if not same):
            self.faults.append(
                f"{recording.name}: {field} is {getattr(found, field)!r:.200}, not {getattr(wanted, field)!r:.200}"
            )
        if not (wanted.tool_calls or found.tool_calls):
            agreed.pop("tool_calls", None)
        api = "" if recording.api == recording.provider else f", {recording.api}"
        for row in (recording.provider + api + ", streamed" * bool(recording.events), "~all"):
            for field, same in (agreed | {"all": all(agreed.values())}).items():
                self.rows[row][field].append(same)

    def print(self, title):
        print(f"## {title}\n\nEach cell: how many agree, of the recordings that have such a value.\n")
        rows = [
            [name.lstrip("~"), *(f"{sum(row[f])}/{len(row[f])}" if row[f] else "" for f in ("all", *FIELDS))]
            for name, row in sorted(self.rows.items())
        ]
        table(["provider", "exchanges", *FIELDS.values()], rows)
        table(["left out", "why"], [(count, why) for why, count in self.left_out.most_common()])
        print("".join(f"- {fault}\n" for fault in self.faults))


async def replay(folder):
    clients, proxy = Tally(), Tally()
    with tempfile.TemporaryDirectory() as project, Replayer() as server:
        (path := Path(project, "agent.yaml")).write_text(AGENT)
        file = AgentFile.read(path)
        for recording in recordings(folder):
            if why := left_out(recording, of_proxy=False):
                clients.left_out[why] += 1
            else:
                clients.add(recording, recording.reading(), await by_client(recording, server, file))
            if why := left_out(recording, of_proxy=True):
                proxy.left_out[why] += 1
            else:
                wanted = recording.reading()
                proxy.add(
                    recording, wanted._replace(stop="end") if wanted.stop == "refusal" else wanted, by_proxy(recording)
                )
    return clients, proxy


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path)
    folder = parser.parse_args().path
    if not any(folder.glob("*.jsonl")):
        parser.error(f"{folder} holds no .jsonl file.")
    clients, proxy = asyncio.run(replay(folder))
    clients.print("Through the product's clients")
    proxy.print("Through the recording proxy's readers")
    return bool(clients.faults or proxy.faults)


if __name__ == "__main__":
    sys.exit(main())
