"""A support desk on Google's SDK, which calls the tool by itself."""

import json
import sys
from pathlib import Path

from google import genai
from google.genai import types

ORDERS = json.loads(Path(__file__).with_name("orders.json").read_text())
MODEL = "gemini-2.5-flash"

TRIAGE = """
You sort support tickets.
Answer with one word: damaged, late or unwanted.
"""

client = genai.Client()


def get_order(order_id: str) -> dict:
    """Look up an order by its number."""
    return ORDERS[order_id]


def answer(ticket: str) -> str:
    topic = client.models.generate_content(
        model=MODEL,
        contents=ticket,
        config=types.GenerateContentConfig(system_instruction=TRIAGE, temperature=0),
    ).text
    decision = client.models.generate_content(
        model=MODEL,
        contents=ticket,
        config=types.GenerateContentConfig(
            system_instruction=[
                "You decide what a shop offers its customers.",
                f"The problem in this ticket is: {topic}.",
                "Look up the order first. Answer with one of: replacement, refund, store credit.",
            ],
            tools=[get_order],
        ),
    ).text
    chunks = client.models.generate_content_stream(
        model=MODEL,
        contents=f"Decision: {decision}",
        config=types.GenerateContentConfig(
            system_instruction="You write to the customer. State the decision in one sentence."
        ),
    )
    return "".join(chunk.text or "" for chunk in chunks)


if __name__ == "__main__":
    print(answer(sys.argv[1]))
