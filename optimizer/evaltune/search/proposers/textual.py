"""The textual phase: each axis has a chain of rewrites, and the chains take turns."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from evaltune.gateway.budget import Spend
from evaltune.metrics.scored import Scored
from evaltune.rollouts.failures import is_unscored
from evaltune.search.context import Context
from evaltune.search.planner import FIRST_BATCH
from evaltune.search.proposal import Lead, PhaseProposer, Proposal, Trial
from evaltune.search.proposers import feedback
from evaltune.search.proposers.rewriter import Complete, Rewriter, UnusableError, Variant, flaw
from evaltune.spec.identity import digest
from evaltune.spec.schema.search import TextualAxis

_ATTEMPTS_RECALLED = 6
FEEDBACK_CHARS = 24_000


@dataclass(eq=False)
class _Chain:
    axis: TextualAxis
    attempts: deque[str] = field(default_factory=lambda: deque(maxlen=_ATTEMPTS_RECALLED))
    # Under `chain: momentum`: the last attempt's text and results, if it lost.
    last_lost: tuple[str, Sequence[Scored]] | None = None


class TextualProposer(PhaseProposer):
    phase = "textual"

    def __init__(
        self,
        context: Context,
        complete: Complete,
        feedback_chars: int = FEEDBACK_CHARS,
        keys: Mapping[Variant, str] | None = None,
    ) -> None:
        """`keys` gives the ledger key of each call that `complete` has made."""
        self._keys = {} if keys is None else keys
        self._context, self._complete, self._feedback_chars = context, complete, feedback_chars
        self._chains = {axis.path: _Chain(axis) for axis in context.spec.axes.textual}
        self._turns = deque(self._chains.values())
        self._asked: set[str] = set()
        self._tries: Counter[str] = Counter()
        # Texts that failed on every case, and how. That is not chance, so they are not raced again.
        self._broken: dict[str, str | None] = {}

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        # Chains that were done get another turn, behind those that were still waiting for theirs.
        self._turns.extend(chain for chain in self._chains.values() if chain not in self._turns)
        for chain in self._turns:
            chain.last_lost = None

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        while self._turns:
            chain = self._turns.popleft()
            if proposal := await self._step(chain, lead):
                self._turns.append(chain)
                return [proposal]
        return []

    async def tell(self, trial: Trial) -> None:
        proposal = trial.proposal
        chain = self._chains[proposal.axis or ""]
        if is_unscored(trial.scores):
            self._broken[digest(dict(proposal.changes))] = trial.problem
        summary = feedback.clipped(proposal.summary or "a rewrite", 300)
        problem = feedback.clipped(" ".join((trial.problem or "").split()), 600)
        if trial.gain is None:
            chain.attempts.append(f"- {summary}: not tried, because {problem}")
            return
        verdict = {"lead": "kept", "over_ceiling": "too dear or too slow"}.get(trial.outcome, "lost")
        result = f"{verdict}, loss {-trial.gain:+.3f} on {len(trial.scores)} cases"
        chain.attempts.append(f"- {summary}: {result}" + f". Error: {problem}" * bool(problem))
        momentum = self._context.spec.textual_phase.chain == "momentum"
        follows = momentum and trial.outcome != "lead" and not is_unscored(trial.scores)
        chain.last_lost = (proposal.changes[chain.axis.path], trial.scores) if follows else None

    async def _step(self, chain: _Chain, lead: Lead) -> Proposal | None:
        context, axis = self._context, chain.axis
        if context.spec.goal == "quality" and not feedback.failing(lead.scores, context.loss):
            return None
        text, scores = chain.last_lost or (lead.values[axis.path], lead.scores)
        shown = self._feedback(chain, scores)
        # The Critic has answered this very prompt before, so the chain would repeat itself.
        if (question := digest(axis.path, text, shown)) in self._asked:
            return None
        self._asked.add(question)
        rewriter, gradient, summary = Rewriter(self._complete, len(self._asked)), None, None
        # A rewrite that there is no money to race is not worth asking for.
        with context.planner.step(min(len(lead.scores), FIRST_BATCH), Spend(calls=2)):
            try:
                gradient = await rewriter.criticize(axis.path, text, shown, context.spec.goal)
                if gradient is None:
                    return None
                new_text, summary = await rewriter.apply(text, gradient, axis.max_chars)
                changes, skipped = {axis.path: new_text}, flaw(new_text, text, axis.max_chars)
            except UnusableError as error:
                changes, skipped = {}, str(error)
        if problem := self._broken.get(digest(changes)):
            skipped = f"this text has failed before: {problem}"
        agent = digest({**lead.values, **changes})
        self._tries[agent] += not skipped
        if not skipped and self._tries[agent] > 2:
            skipped = "this text has lost twice"
        replies = tuple(self._keys[variant] for variant in rewriter.suspect if variant in self._keys)
        is_rerun = self._tries[agent] > 1
        return Proposal(changes, summary, axis.path, gradient, skipped, is_rerun, rewriter.bill, replies=replies)

    def _feedback(self, chain: _Chain, scores: Sequence[Scored]) -> str:
        sections = [feedback.describe_quality(scores, self._context.loss, self._feedback_chars)]
        if self._context.spec.goal != "quality":
            sections.insert(0, feedback.describe_expense(scores))
        if chain.attempts:
            sections.append("\n".join(["Earlier attempts, oldest first (a lower loss is better):", *chain.attempts]))
        return "\n\n".join(sections)
