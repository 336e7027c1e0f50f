"""What the Critic is told of earlier rewrites: what each changed, and which cases it fixed and broke."""

from collections.abc import Sequence

from evaltune.metrics.loss import Loss
from evaltune.metrics.scored import Scored
from evaltune.search.proposal import Trial
from evaltune.search.proposers.feedback import in_one_line
from evaltune.search.proposers.traces import sentences
from evaltune.spec.clipping import clipped

# A smaller change of a graded score is mostly noise.
_FLIP = 0.25
_WORDING_CHARS = 240


def describe_attempt(trial: Trial, name: str, parent: str, before: Sequence[Scored], loss: Loss) -> str:
    """`parent` is the text that was rewritten, and `before` holds the results of the lead that the trial raced."""
    line = f"- {name}{clipped(trial.proposal.summary or 'a rewrite', 300)}: "
    problem = clipped(" ".join((trial.problem or "").split()), 600)
    if trial.gain is None:
        return f"{line}not tried, because {problem}"
    lost = "too dear or too slow" if trial.outcome == "over_ceiling" else "not kept" if trial.gain > 0 else "lost"
    verdict = "kept" if trial.kept else lost
    line += f"{verdict}, loss {-trial.gain:+.3f} on {len(trial.scores)} cases"
    if problem:
        line += f". Error: {problem}"
    earlier = {scored.case.id: loss.quality(scored) or 0.0 for scored in before}
    changes = [
        ((loss.quality(now) or 0.0) - earlier[now.case.id], now) for now in trial.scores if now.case.id in earlier
    ]
    broken = [scored for change, scored in changes if change <= -_FLIP]
    line += f". It fixed {sum(change >= _FLIP for change, _ in changes)} and broke {len(broken)}"
    if broken and not problem:
        line += f", such as {in_one_line(broken[0], 100)}"
    if verdict == "kept":
        return line
    # A kept edit can be read in the text itself.
    old, new = (list(map(str.strip, sentences(text))) for text in (parent, *trial.proposal.changes.values()))
    for verb, these, others in (("added", new, set(old)), ("removed", old, set(new))):
        if wording := " ".join(sentence for sentence in these if sentence and sentence not in others):
            line += f"\n  It {verb}: {clipped(wording, _WORDING_CHARS)}"
    return line
