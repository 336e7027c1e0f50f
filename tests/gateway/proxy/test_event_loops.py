"""A program with one async client, as with pydantic-ai's `run_sync`, though its cases run in several loops."""

import evaltune
from tests.support.pipeline import program

CODE = """
import asyncio, os, httpx2
key, url = os.environ["OPENAI_API_KEY"], os.environ["OPENAI_BASE_URL"]
client = httpx2.AsyncClient(base_url=url, headers={"Authorization": "Bearer " + key})

def answer(question):
    body = {"model": "gpt-4o", "messages": [{"role": "user", "content": question}]}
    for _ in range(2):
        reply = asyncio.run(client.post("/chat/completions", json=body))
    return reply.json()["choices"][0]["message"]["content"]
"""


def test_one_async_client_serves_the_event_loops_of_all_cases(server):
    server.handler = lambda _: "yes"
    result = evaltune.evaluate(program(CODE, cases=6), workers=0)
    assert (result.loss, result.calls, len(server.requests)) == (0, 6, 12)
