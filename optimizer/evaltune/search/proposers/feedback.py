"""What the Critic is told about an attempt. Its size is bounded whatever the cases hold."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest

import orjson

from evaltune.agents.answer import Step
from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import NO_LABEL, Scored, steps_of
from evaltune.search.ceilings import mean_latency_ms, mean_usd
from evaltune.search.proposers.traces import Traces, describe_step_costs
from evaltune.spec.clipping import clipped
from evaltune.spec.media import Media

_MOST_CASES = 20
_MOST_PASSED, _PASSED_CHARS = 6, 200
# A case with its steps is several times as long. After this many, only the ends of each step's reply are shown.
_FULL_TRACES, _BRIEF_REPLY_CHARS = 5, 90
_SHORTEST_CASE_CHARS = 1200
_MOST_CONFUSIONS = 12
# Images and pages of PDFs.
_MOST_PICTURES, _MOST_MEDIA_BYTES = 6, 12 * 2**20
LONGEST_LABEL = 60


def failing(scores: Sequence[Scored], loss: Loss) -> list[Scored]:
    """Worst first, and among equals the newest, so that each step brings other cases."""
    rated = [(quality, scored) for scored in reversed(scores) if (quality := loss.quality(scored)) is not None]
    return [scored for quality, scored in sorted(rated, key=lambda item: item[0]) if quality < 1 - 1e-9]


def samples(failed: Sequence[Scored], count: int) -> list[list[Scored]]:
    """The failures to show for each of `count` rewrites. With several, each starts from another kind of mistake."""
    if count == 1:
        return [_labels_in_turn(failed[: 3 * _MOST_CASES])[:_MOST_CASES]]
    worst = list(chain(*_by_label(failed[: count * _MOST_CASES])))
    # A Critic that sees fewer cases finds fewer causes, which costs more than an overlap between the samples does.
    size = min(len(worst), _MOST_CASES)
    starts = (number * len(worst) // count for number in range(count))
    return [(worst * 2)[start : start + size] for start in starts]


def media_of(failures: Sequence[Scored]) -> tuple[Media, ...]:
    """Those of the first failures, as far as they fit."""
    chosen: dict[Media, None] = {}
    for scored in failures[:_MOST_PICTURES]:
        more = chosen | dict.fromkeys(scored.case.media)
        if sum(each.pages or 1 for each in more) <= _MOST_PICTURES and sum(e.size for e in more) <= _MOST_MEDIA_BYTES:
            chosen = more
    return tuple(chosen)


def describe_scores(scores: Sequence[Scored], loss: Loss) -> str:
    metrics = loss.metrics(scores)
    deciding = {
        key: value for key, value in metrics.items() if key.split(".")[0] in loss.weights or key in loss.weights
    }
    lines = [f"Mean scores from 0 to 1 on {len(scores)} cases:"]
    lines += [f"- {key}: {value:.2f}" for key, value in deciding.items()]
    if deciding:
        lines.append(f"The weakest is {min(deciding, key=deciding.__getitem__)}.")
    return "\n\n".join(filter(None, ["\n".join(lines), _confusions(scores)]))


def describe_passed(scores: Sequence[Scored], shown: Sequence[Scored], loss: Loss, chars: int) -> str:
    """Cases with full marks. Those come first whose answer was wrongly given to one of the failures `shown`."""
    given = {scored.answers[-1].text.strip() for scored in shown}
    passed = [scored for scored in reversed(scores) if (loss.quality(scored) or 0) >= 1 - 1e-9]
    ordered = _labels_in_turn(sorted(passed, key=lambda scored: scored.case.label not in given))
    lines = [f"- {in_one_line(scored, _PASSED_CHARS)}" for scored in ordered[:_MOST_PASSED]]
    while sum(map(len, lines)) > chars:
        lines.pop()
    return "\n".join(["Cases that it got right, and must not lose:", "<passed>", *lines, "</passed>"]) if lines else ""


def in_one_line(scored: Scored, chars: int) -> str:
    last = scored.answers[-1]
    asked, answer = (clipped(" ".join(text.split()), chars) for text in (scored.case.turns[-1].transcript, last.text))
    tools = ", ".join(use.name for use in last.tools)
    return f"{asked!r}, answered {answer!r}" + f" after calling {tools}" * bool(tools)


def describe_expense(scores: Sequence[Scored]) -> str:
    count = len(scores)
    buckets = zip(*(scored.agent_bill.usage for scored in scores), strict=True)
    fresh, written, read, output = (sum(bucket) / count for bucket in buckets)
    lines = [
        f"One case costs ${mean_usd(scores):.6f} and takes {mean_latency_ms(scores):.0f} ms on average.",
        f"Tokens a case: {fresh:.0f} fresh input, {written:.0f} cache write, {read:.0f} cache read, {output:.0f} out.",
    ]
    results: dict[str, list[int]] = defaultdict(list)
    for use in (use for scored in scores for answer in scored.answers for use in answer.tools):
        results[use.name].append(len(use.result))
    lines += [
        f"Tool {name}: {len(sizes) / count:.1f} calls and about {sum(sizes) / count / 4:.0f} result tokens a case."
        for name, sizes in sorted(results.items())
    ]
    return "\n".join(lines + describe_step_costs(scores))


def describe_texts(texts: Mapping[str, str], models: Mapping[str, str], chars: int) -> str:
    blocks = []
    for path, text in texts.items():
        model = f' model="{models[path]}"' if models.get(path) else ""
        blocks.append(f'<other path="{path}"{model}>\n{clipped(text, chars // len(texts))}\n</other>')
    return "\n".join(["The agent's other texts:", *blocks]) if blocks else ""


def _confusions(scores: Sequence[Scored]) -> str:
    pairs = [pair for scored in scores for pair in next(iter(scored.labels.values()), ())]
    expected = {label for label, _ in pairs}
    # Answers that are nearly all different are not labels.
    if not pairs or len(expected) > 0.8 * len(pairs) > 8 or max(map(len, expected)) > LONGEST_LABEL:
        return ""
    wrong = Counter((label, clipped(given, LONGEST_LABEL)) for label, given in pairs if label != given)
    lines = [f"- expected {a!r}, answered {b!r}: {count}" for (a, b), count in wrong.most_common(_MOST_CONFUSIONS)]
    if strays := sorted({given for _, given in wrong} - expected - {NO_LABEL}):
        lines.append(f"Answered, but never expected in these cases: {', '.join(map(repr, strays[:_MOST_CONFUSIONS]))}")
    return "\n".join(["Confusion counts:", *lines]) if lines else ""


def _by_label(scores: Sequence[Scored]) -> list[list[Scored]]:
    groups: dict[str | None, list[Scored]] = defaultdict(list)
    for scored in scores:
        groups[scored.case.label].append(scored)
    return list(groups.values())


def _labels_in_turn(scores: Sequence[Scored]) -> list[Scored]:
    """So that one kind of case cannot fill a sample."""
    return [scored for scored in chain(*zip_longest(*_by_label(scores))) if scored]


def describe_failures(sample: Sequence[Scored], chars: int, texts: Mapping[str, str]) -> str:
    """`texts` are those of the agent's that the reader has been shown already."""
    traces = Traces(texts)
    shown: list[str] = []
    for scored in sample:
        in_full = bool(steps_of(scored)) and len(shown) < _FULL_TRACES
        fields = list(_fields(scored, traces if in_full else None))
        # The full traces share two thirds of the room.
        room = chars * 2 // 3 // _FULL_TRACES if in_full else chars // len(sample)
        each = max(_SHORTEST_CASE_CHARS, room) // max(2, len(fields) // 2)
        text = clipped("\n".join(f"{name}: {clipped(value, each)}" for name, value in fields), chars // 2)
        if sum(map(len, shown)) + len(text) > chars:
            break
        shown.append(text)
    cases = [f"<case>\n{text}\n</case>" for text in shown]
    return "\n".join(["Cases that lost points:", *cases]) if cases else ""


def _brief(steps: Sequence[Step]) -> Iterator[tuple[str, str]]:
    """The last call of each step."""
    for name, step in {step.name or "unnamed": step for step in steps}.items():
        reply = step.error or " ".join([*step.reply.split(), *step.tool_calls])
        yield f"step {name}", clipped(reply, _BRIEF_REPLY_CHARS)


def _fields(scored: Scored, traces: Traces | None) -> Iterator[tuple[str, str]]:
    for turn, answer in zip(scored.case.turns, scored.answers, strict=True):
        yield "input", turn.transcript
        yield from traces.fields(answer.steps, turn.input) if traces else _brief(answer.steps)
        yield from ((f"step {name}", text) for name, text in answer.reported_steps)
        for use in answer.tools:
            yield f"called {use.name}", f"{orjson.dumps(use.args).decode()} -> {use.error or use.result}"
        if answer.retrieved and not answer.tools:
            yield "retrieved", "\n".join(answer.retrieved)
        yield "answer", answer.text
        if turn.expected is not None:
            yield "expected", turn.expected
        if turn.expected_tools:
            yield "expected tools", ", ".join(tool.name for tool in turn.expected_tools)
    if scored.failure:
        yield "failed", scored.failure.message
    yield "scores", ", ".join(f"{key} {value:.2f}" for key, value in scored.metrics.items())
    for key, reason in scored.reasons.items():
        if not scored.failure or reason != scored.failure.message:
            yield f"{key} says", reason
