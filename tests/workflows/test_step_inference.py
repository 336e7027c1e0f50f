"""Steps and their templates, from the prompts that a program was seen to send."""

import random
from datetime import datetime
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaltune.spec.agent_file import AgentFile
from evaltune.spec.step_templates import fixed_parts, values_in
from evaltune.workflows.discovery.samples import Sample
from evaltune.workflows.discovery.steps import SeenCall, find_steps
from evaltune.workflows.source.files import Sources

PREAMBLE = "You work for the support desk of a shop that sells shoes. Be polite, and never promise anything.\n"
WORDS = "the of a parcel refund days within is and to policy store item in for".split()  # noqa: SIM905


def passage(seed, size=30):
    return f"The {' '.join(random.Random(seed).choices(WORDS, k=size))} here."


def numbered(seed):
    return "".join(f"[{k}] {passage(9 * seed + k)}\nSource: wiki\n" for k in range(2 + seed % 2))


def ticket(number):
    return f"Ticket about my order {number}, please help."


def found(program, cases=6, source=""):
    """`program` gives a case's prompts. A tuple is one call with several system texts."""
    Path("app.py").write_text(source)
    calls = [
        SeenCall([Sample(text, n, (ticket(n),)) for text in (each if isinstance(each, tuple) else [each])], "m", None)
        for n in range(cases)
        for each in program(n)
    ]
    return find_steps(calls, Sources(AgentFile.of({"name": "a", "target": {"python": "app.py:answer"}})))


@pytest.mark.parametrize(
    ("program", "templates"),
    [
        (lambda n: [PREAMBLE] * (n + 1), [PREAMBLE]),
        (lambda n: [ticket(n)], []),
        (lambda n: [f"Sort this: {ticket(n)}\nOne word."], ["Sort this: {{input}}\nOne word."]),
        (lambda n: [f"Reply in {['French', 'Frisian'][n % 2]}, briefly."], ["Reply in {{value}}, briefly."]),
        (lambda n: [f"Answer from:\n{passage(n)}"], ["Answer from:\n{{from}}"]),
        (
            lambda n: [f"Use these.\nContext:\n{passage(n // 2)}\n\nQuestion: {ticket(n)}\nBe brief."],
            ["Use these.\nContext:\n{{context}}\n\nQuestion: {{input}}\nBe brief."],
        ),
        (
            lambda n: [f"Cite passages:\n{numbered(n)}\nBe brief."],
            ["Cite passages:\n{{passages}}\nSource: wiki\n\nBe brief."],
        ),
        (lambda n: [PREAMBLE + "Sort it.", PREAMBLE + "Answer it."], [PREAMBLE + "Sort it.", PREAMBLE + "Answer it."]),
        (
            lambda n: [f"{PREAMBLE}{task}\n{passage(n, 200)}" for task in ("Sort it.", "Answer it.")],
            [PREAMBLE + "Sort it.\n{{value}}", PREAMBLE + "Answer it.\n{{value}}"],
        ),
        (lambda n: [f"Grade passage:\n{passage(9 * n + k)}" for k in range(3)], ["Grade passage:\n{{passage}}"]),
        (
            lambda n: [PREAMBLE] + [f"Escalate to a person. They wrote: {ticket(n)}"] * (n == 2),
            [PREAMBLE, "Escalate to a person. They wrote: {{input}}"],
        ),
        (lambda n: [f"Sort it, like '{ticket(0)}'."], [f"Sort it, like '{ticket(0)}'."]),
        (lambda n: [(PREAMBLE, "Sort it."), (PREAMBLE, "Answer it.")], ["Sort it.", "Answer it."]),
        (
            lambda n: [f"请根据以下内容回答问题\n{['退款需要三天', '包裹已经寄出', '商店休息'][n % 3]}。\n请简短。"],
            ["请根据以下内容回答问题\n{{value}}。\n请简短。"],
        ),
    ],
)  # fmt: skip
def test_templates_from_samples_alone(program, templates):
    assert [step.instructions for step in found(program)] == templates


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%A, %B %d, %Y", "%d.%m.%Y", "%Y-%m-%dT%H:%M:%S", "%d %b %Y at %H:%M"])
def test_today_varies_and_another_date_does_not(form):
    text = "Today is {}. The rules of 2019-03-04 hold from 9:00."
    (step,) = found(lambda n: [text.format(datetime.now().strftime(form))])
    assert step.instructions == text.format("{{now}}")


def test_a_long_prompt_keeps_its_fixed_parts():
    first, second = passage("a", 8000) + "\n", "\nRules:\n" + passage("b", 8000) + "\n"
    (step,) = found(lambda n: [first + passage(n, 2000) + second + passage(-n - 1, 2000)], cases=3)
    assert fixed_parts(step.instructions) == [first, second, ""]


def test_a_rare_step_is_found_among_hundreds_of_calls():
    def program(n):
        return [PREAMBLE if k == 37 else f"Grade this:\n{passage(100 * n + k)}" for k in range(100)]

    assert [(step.instructions, len(step.calls)) for step in found(program)] == [
        ("Grade this:\n{{this}}", 594),
        (PREAMBLE, 6),
    ]


def test_the_source_shows_what_samples_cannot_and_names_the_steps():
    source = f"""
PREAMBLE = {PREAMBLE!r}
REFUND_PROMPT = PREAMBLE + "Handle the refund."
RULES = "Answer from the passages only, and say so if they do not help."
def route(user): return f"{{PREAMBLE}}Sort it for {{user.plan}} customers."
def track(): return f"{{PREAMBLE}}Find the parcel."
def answer(docs): return f"{{RULES}}\\n\\nThe passages: {{docs}}"
"""
    rules = "Answer from the passages only, and say so if they do not help.\n\nThe passages: "
    tasks = ("Handle the refund.", "Find the parcel.")
    steps = found(
        lambda n: [f"{PREAMBLE}Sort it for gold customers.", PREAMBLE + tasks[n % 2], rules + passage(n)], source=source
    )
    assert {step.name: step.instructions for step in steps} == {
        "route": "{{preamble}}Sort it for {{plan}} customers.",
        "refund": "{{preamble}}Handle the refund.",
        "rules": rules + "{{docs}}",
        "track": "{{preamble}}Find the parcel.",
    }


def test_a_step_is_not_named_after_its_result_nor_a_variable_after_a_keyword():
    source = "stream = ask('Sort tickets into {% for t in teams %}{{ t }},{% endfor %} now.')\nr = ask('Write back.')"
    steps = found(lambda n: ["Sort tickets into a,b, now.", "Write back."], source=source)
    assert {step.name: step.instructions for step in steps} == {
        "sort_tickets": "Sort tickets into {{teams}} now.",
        "write_back": "Write back.",
    }


def test_two_steps_that_one_function_builds_stay_two():
    source = "def ask(task): return f'You work for the support desk of a shop. {task}'"
    prompts = [f"You work for the support desk of a shop. {task}" for task in ("Sort it.", "Answer it.")]
    assert [step.instructions for step in found(lambda n: prompts, source=source)] == prompts


pieces = st.lists(st.sampled_from([*WORDS[:4], *" \n.:{}é", "{{x}}", "{{value}}", "Note: "]), max_size=12).map("".join)


@settings(max_examples=60)
@given(
    parts=st.lists(pieces, min_size=3, max_size=3), values=st.lists(st.tuples(pieces, pieces), min_size=1, max_size=5)
)
def test_every_sample_matches_its_template(parts, values):
    prompts = [f"{PREAMBLE}{parts[0]}{a}{parts[1]}{b}{parts[2]}" for a, b in values]
    (step,) = found(lambda n: [prompts[n]], cases=len(prompts))
    assert all(values_in(prompt, step.instructions) is not None for prompt in prompts)
    assert step.instructions.startswith(PREAMBLE[:-1])
