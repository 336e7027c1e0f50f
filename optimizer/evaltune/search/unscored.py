"""Trials that measured nothing. A search in which all trials are such is an error, and not "Unchanged"."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from evaltune.errors import EvaltuneError, InputError, RunStoppedError, counted
from evaltune.metrics.scored import Scored
from evaltune.rollouts.failures import forget_failures, is_unscored, total_failure
from evaltune.search.context import Context
from evaltune.search.proposal import Lead, Trial
from evaltune.search.proposers.feedback import failing

# Phases whose proposer may decide that there is nothing to try.
_MAY_DECLINE = {"textual", "custom"}
_PROPOSER_ADVICE = (
    "Check the model under evaluations.optimizer.proposer, which is the agent's own unless you name one: "
    "it may need a higher max_tokens, or be too weak."
)


class UnscoredTrials:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._asked: set[str] = set()
        self._scored: set[str] = set()
        self._unscored: dict[str, list[Trial]] = defaultdict(list)

    def note(self, phase: str, trials: list[Trial], lead: Lead) -> None:
        """One wave, and the lead that it raced."""
        self._asked.add(phase)
        for trial in trials:
            # Failing on every case counts as a score, unless the lead fails on every case too.
            fixes_nothing = total_failure(trial.scores) and total_failure(lead.scores)
            if trial.outcome != "lead" and (not trial.scores or is_unscored(trial.scores) or fixes_nothing):
                self._unscored[phase].append(trial)
            else:
                self._scored.add(phase)

    def count(self, phase: str) -> int:
        """0 once the phase has scored any trial."""
        return 0 if phase in self._scored else len(self._unscored.get(phase, ()))

    def causes(self) -> Iterator[str]:
        """A sentence for each phase that scored none of its trials."""
        for phase, trials in self._unscored.items():
            problems = Counter(trial.problem for trial in trials if trial.problem)
            if problems and phase not in self._scored:
                [(problem, _)] = problems.most_common(1)
                which = "its only trial" if len(trials) == 1 else f"any of its {counted(len(trials), 'trial')}"
                advice = f" {_PROPOSER_ADVICE}" * (phase == "textual" and not any(trial.scores for trial in trials))
                yield f"The {phase} phase could not score {which}: {problem.rstrip('.')}.{advice}"

    def error(self, lead: Lead, cap: str | None) -> EvaltuneError | None:
        """Once the search is over: why it has no verdict, if so."""
        context = self._context
        perfect = context.spec.goal == "quality" and lead.scores and not failing(lead.scores, context.loss)
        if self._scored or perfect:
            return None
        causes = list(self.causes())
        if failure := total_failure(lead.scores):
            causes.insert(0, f"The original agent failed on every case, and no trial mended that: {failure.message}")
        if cap:
            causes.append(f"{cap} was reached before any trial was scored. Raise it with --{cap.replace('_', '-')}.")
        if causes:
            return RunStoppedError("\n".join(["No candidate was scored, so there is no verdict.", *causes]))
        if self._asked and not self._asked & _MAY_DECLINE:
            return InputError(
                "The axes gave nothing to try. A numeric axis needs a value other than the agent's own, and demos need "
                "3 train cases of one turn, with a ground truth or an answer that scores well. Check `axes`."
            )
        return None

    def forget(self, lead: Lead) -> None:
        """Drops the unusable replies from the ledger, so that the same command asks for them again."""
        ledger = self._context.ledger
        scores: list[Scored] = list(lead.scores) if total_failure(lead.scores) else []
        for trial in (trial for trials in self._unscored.values() for trial in trials):
            ledger.discard(trial.proposal.replies)
            scores += trial.scores
        forget_failures(scores, ledger)
        # The money is divided anew, under what may be a higher cap.
        for name in ("samples", *(f"step/{step}" for step in ledger.recall_all("step/"))):
            ledger.forget(name)
