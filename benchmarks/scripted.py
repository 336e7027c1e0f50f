"""Lets the whole product run against a scripted model without HTTP, which would take most of the CPU."""

import contextlib
import json
import re
from unittest import mock

from benchmarks.simulated.world import KNOB, TEXT, case_number, respond_as_proposer
from evaltune.models import clients
from tests.support.server import Request, Say, render

# Nothing is sent, and nothing listens there.
MODEL = {"provider": "anthropic", "name": "claude-haiku-4-5", "endpoint": "http://127.0.0.1:9", "api_key": "none"}


class Meter:
    """The model's own bill, at Haiku 4.5's prices."""

    calls = usd = 0


@contextlib.contextmanager
def serving(handler):
    meter = Meter()

    class Scripted:
        async def send(self, payload, attempt):
            # A payload has the keys of Anthropic's request that a `Request` reads.
            request = Request(
                payload | {"output_config": {"format": {"schema": payload.get("schema")}}}, {}, "messages"
            )
            reply = handler(request)
            if not isinstance(reply, Say):
                reply = Say(reply if isinstance(reply, str) else json.dumps(reply))
            render(request, reply)
            meter.calls += 1
            meter.usd += (request.usage[0] + 5 * request.usage[3]) / 1e6
            return {"parts": [{"kind": "text", "content": reply.text}], "stop": reply.stop, "usage": [*request.usage]}

        async def aclose(self):
            pass

    async def connect(api, context):
        return Scripted()

    # Nobody reads these runs' reports.
    with mock.patch.object(clients, "connect", connect), mock.patch("evaltune.run.optimize.write_reports"):
        yield meter


def agent_in(world, name, *, prompt_chars=600, **search):
    """A world's agent, whose one knob, if it has one, is the temperature."""
    axes = {"textual": [{"path": TEXT}]}
    if world.rules.knobs:
        axes["numeric"] = [{"path": "model.temperature", "type": "float", "range": [0, 1]}]
    return {
        "name": name,
        "model": MODEL | {"temperature": 0.9, "max_tokens": 200},
        "instructions": {"inline": f"[{name}] draft 0 ".ljust(prompt_chars, ".")},
        "test_cases": world.rows(),
        "evaluations": {
            "metrics": [{"type": "standard", "metric": "equality"}],
            "optimizer": {"axes": axes, "seed": world.seed} | search,
        },
    }


def values_of(text, temperature):
    return {TEXT: text} | {KNOB.format(0): temperature}


def model_of(worlds, growth=0):
    """Answers for each agent of `worlds`, by its name. Each rewrite adds `growth` characters."""
    asked = {}

    def respond(request):
        proposing = request.role != "agent"
        text = re.search(r"<text>\n(.*?)\n</text>", request.input, re.DOTALL)[1] if proposing else request.system
        name = re.match(r"\[(\w+)\]", text)[1]
        world = worlds[name]
        if proposing:
            reply = respond_as_proposer(world, request.system, request.input)
            if "new_text" in reply:
                reply["new_text"] = reply["new_text"].ljust(len(text) + growth, ".")
            return reply
        case, temperature = case_number(request.input), request.body["temperature"]
        key = text, temperature, case
        asked[key] = asked.get(key, 0) + 1
        right = world.scorer(values_of(text, temperature))(case, asked[key])
        return world.label(case) if right else "other"

    return respond


def true_gain(world, patch):
    values = values_of(patch.get(TEXT, "draft 0"), patch.get("model.temperature", 0.9))
    return world.quality(values) - world.quality(world.original)
