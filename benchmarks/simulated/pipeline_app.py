"""The user's program: three model calls in a row. It uses the standard library's client, which takes little CPU."""

import json
import os
from urllib.request import Request, urlopen

MODEL = "claude-haiku-4-5"
_POLICY = " ".join(f"Follow section {number} of the handbook of the desk." for number in range(30))
PROMPTS = {name: f"You do the {name} step, by draft 0. {_POLICY}" for name in ("extract", "decide", "write")}


def ask(system, text, model=MODEL):
    """The reply, and its usage."""
    body = {"model": model, "max_tokens": 200, "system": system, "messages": [{"role": "user", "content": text}]}
    headers = {"content-type": "application/json", "x-api-key": "none", "anthropic-version": "2023-06-01"}
    request = Request(f"{os.environ['ANTHROPIC_BASE_URL']}/v1/messages", json.dumps(body).encode(), headers)
    with urlopen(request) as response:
        reply = json.load(response)
    return reply["content"][0]["text"], reply["usage"]


def run(text, prompts, ask=ask):
    """The last line of the last reply, and each step's input, reply and usage."""
    trace = {}
    for name in PROMPTS:
        reply, usage = ask(prompts[name], text)
        trace[name], text = (text, reply, usage), reply
    return text.splitlines()[-1], trace


def answer(text):
    return run(text, PROMPTS)[0]


def answer_with_params(text, config):
    """As 123408f needs it: the prompts come from the agent file, and the program adds up its own usage."""
    output, trace = run(text, config.params)
    usage = {key: sum(usage[key] for *_, usage in trace.values()) for key in ("input_tokens", "output_tokens")}
    return {"output": output, "usage": usage | {"model": MODEL}}
