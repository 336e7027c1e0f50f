"""The one test-file scorer, so that every optimizer's result is measured by the same requests."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from openai import OpenAI
from suite import INTENTS, MAX_TOKENS, MODEL, read_cases

from evaltune.models.local import LocalServer, label_grammar

Demos = Sequence[Mapping[str, str]]


def chat_turns(instructions: str, demos: Demos, text: str) -> list[dict[str, str]]:
    turns = [{"role": "system", "content": instructions}]
    for demo in demos:
        turns += [{"role": "user", "content": demo["input"]}, {"role": "assistant", "content": demo["output"]}]
    return [*turns, {"role": "user", "content": text}]


def accuracy_on_test(server: LocalServer, suite: Path, *, instructions: str, demos: Demos, temperature: float) -> float:
    """The share of the suite's whole test file answered right. Each demo is `{input, output}`."""
    cases = read_cases(suite, "test")
    right = 0
    with OpenAI(base_url=server.base_url, api_key=server.api_key) as client:
        for number, case in enumerate(cases):
            reply = client.chat.completions.create(
                model=MODEL,
                messages=chat_turns(instructions, demos, case["input"]),
                temperature=temperature,
                max_tokens=MAX_TOKENS,
                seed=number,
                extra_body={"grammar": label_grammar(INTENTS)},
            )
            right += reply.choices[0].message.content == case["ground_truth"]
    return right / len(cases)
