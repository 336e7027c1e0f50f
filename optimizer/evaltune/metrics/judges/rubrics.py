"""What each judged metric asks, what its judge is shown, and which flaws it must notice."""

from dataclasses import dataclass
from typing import Literal

from evaltune.spec.schema.judges import GEvalSpec

Shown = Literal["input", "expected", "context", "retrieved", "rival", "answer"]
Flaw = Literal["off_topic", "garbled", "invented", "ruined", "stray_passages"]


@dataclass(frozen=True)
class Rubric:
    task: str
    # A case must have these, or the rollout must produce them.
    needs: tuple[Shown, ...]
    flaws: tuple[Flaw, ...]
    # Shown where a case has them.
    optional: tuple[Shown, ...] = ()
    pass_or_fail: bool = False


_RETRIEVAL_ONLY = "Grade the retrieved passages, which are numbered by rank."

RUBRICS = {
    "groundedness": Rubric(
        "Groundedness: does the answer say only what the retrieved passages support? Check each claim "
        "against them. What you know yourself is no support, even where it is true.\n"
        "10: every claim is supported. 5: the main point is, and some details are not. "
        "0: the main point is unsupported or contradicted.",
        ("input", "retrieved", "answer"),
        ("invented",),
    ),
    "faithfulness": Rubric(
        "Faithfulness: go through the factual claims of the answer, and decide for each whether it follows "
        "from the retrieved passages. Use no knowledge of your own.\n"
        "The score is the share of claims that follow: 10 for all, 5 for half, 0 for none.",
        ("input", "retrieved", "answer"),
        ("invented",),
    ),
    "relevance": Rubric(
        "Relevance: does the answer address what the input asks? Leave style and truth aside.\n"
        "10: it addresses every part, directly. 5: it addresses some of it, or only vaguely. "
        "0: it is about something else, or evades the request.",
        ("input", "answer"),
        ("off_topic",),
    ),
    "answer_relevancy": Rubric(
        "Answer relevancy: go through the statements of the answer, and decide for each whether it helps "
        "with the input. Leave their truth aside.\n"
        "The score is the share that helps: 10 for all, 5 for half, 0 for none.",
        ("input", "answer"),
        ("off_topic",),
    ),
    "coherence": Rubric(
        "Coherence: do the answer's ideas follow from one another and form a whole? Leave truth aside.\n"
        "10: ordered and consistent throughout. 5: it can be followed, with jumps or a contradiction. "
        "0: disconnected fragments.",
        ("input", "answer"),
        ("garbled",),
    ),
    "fluency": Rubric(
        "Fluency: is the answer well written in its own language, in grammar, spelling and choice of words? "
        "Leave aside whether it is true or to the point.\n"
        "10: natural and free of errors. 5: understandable, with errors that distract. 0: unreadable.",
        ("input", "answer"),
        ("garbled",),
    ),
    "contextual_relevancy": Rubric(
        f"Contextual relevancy. {_RETRIEVAL_ONLY} Decide for each of their statements whether it bears on "
        "the input.\nThe score is the share that does: 10 for all, 5 for half, 0 for none.",
        ("input", "retrieved"),
        ("stray_passages",),
    ),
    "contextual_precision": Rubric(
        f"Contextual precision. {_RETRIEVAL_ONLY} Decide for each whether it helps to reach the expected "
        "answer.\n10: all that help rank above all that do not. 5: the best rank of one that helps is 2. "
        "Lower ranks score lower. 0: none helps.",
        ("input", "expected", "retrieved"),
        ("stray_passages",),
    ),
    "contextual_recall": Rubric(
        f"Contextual recall. {_RETRIEVAL_ONLY} Decide for each statement of the expected answer whether the "
        "passages support it.\nThe score is the share that they support: 10 for all, 5 for half, 0 for none.",
        ("input", "expected", "retrieved"),
        ("stray_passages",),
    ),
}

_PARAMS: dict[str, Shown] = {
    "input": "input",
    "actual_output": "answer",
    "expected_output": "expected",
    "context": "context",
    "retrieval_context": "retrieved",
}


def geval_rubric(spec: GEvalSpec) -> Rubric:
    lines = [f"Criteria: {spec.criteria.strip()}"]
    if spec.evaluation_steps:
        lines += ["Follow these steps:", *(f"{n}. {step}" for n, step in enumerate(spec.evaluation_steps, 1))]
    lines.append(
        "10: the criteria are met in full. 0: anything less. Give no other score."
        if spec.strict_mode
        else "10: the criteria are met in full. 5: they are met in part. 0: they are not met at all."
    )
    needs = tuple(_PARAMS[name] for name in spec.evaluation_params or ["input"])
    optional: list[Shown] = [] if spec.evaluation_params else ["expected"]
    if not spec.strict_mode:
        optional.append("rival")
    # Criteria that do not compare with an expected answer may be about tone alone, which straying is not.
    flaws: tuple[Flaw, ...] = ("off_topic", "ruined") if "expected" in needs else ("ruined",)
    return Rubric("\n".join(lines), (*needs, "answer"), flaws, tuple(optional), spec.strict_mode)
