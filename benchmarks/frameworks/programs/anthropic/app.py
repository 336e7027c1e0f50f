"""A support desk on Anthropic's SDK, with streaming, and with its prompts in files."""

import json
import sys
from pathlib import Path

from anthropic import Anthropic

HERE = Path(__file__).parent
ORDERS = json.loads((HERE / "orders.json").read_text())
PROMPTS = {path.stem: path.read_text() for path in (HERE / "prompts").glob("*.md")}
TOOLS = [
    {
        "name": "get_order",
        "description": "Look up an order by its number.",
        "input_schema": {"type": "object", "properties": {"order_id": {"type": "string"}}, "required": ["order_id"]},
    }
]

client = Anthropic()


def ask(system: str, text: str, **options) -> str:
    messages = [{"role": "user", "content": text}]
    while True:
        with client.messages.stream(
            model="claude-haiku-4-5",
            max_tokens=1024,
            system=[{"type": "text", "text": system, "cache_control": {"type": "ephemeral"}}],
            messages=messages,
            **options,
        ) as stream:
            said = "".join(stream.text_stream)
            message = stream.get_final_message()
        if message.stop_reason != "tool_use":
            return said
        results = [
            {"type": "tool_result", "tool_use_id": block.id, "content": json.dumps(ORDERS[block.input["order_id"]])}
            for block in message.content
            if block.type == "tool_use"
        ]
        messages += [{"role": "assistant", "content": message.content}, {"role": "user", "content": results}]


def answer(ticket: str) -> str:
    topic = ask(PROMPTS["triage"], ticket)
    decision = ask(PROMPTS["decide"].format(topic=topic), ticket, tools=TOOLS)
    return ask(PROMPTS["reply"], f"Decision: {decision}")


if __name__ == "__main__":
    print(answer(sys.argv[1]))
