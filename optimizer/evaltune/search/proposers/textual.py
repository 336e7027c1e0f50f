"""The textual phase: each axis has a chain of rewrites, and each trial goes to the text that is most to blame."""

from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import orjson

from evaltune.gateway.budget import Spend
from evaltune.metrics.scored import Scored, steps_of
from evaltune.rollouts.failures import is_unscored
from evaltune.search.context import Context
from evaltune.search.planner import FIRST_BATCH
from evaltune.search.proposal import Lead, PhaseProposer, Proposal, Trial
from evaltune.search.proposers import feedback
from evaltune.search.proposers.attempts import describe_attempt
from evaltune.search.proposers.blame import Blame, blamed
from evaltune.search.proposers.notes import Topic, Topics
from evaltune.search.proposers.rewriter import Complete, Rewriter, UnusableError, Variant, explain_variables, flaw
from evaltune.search.proposers.traces import calls_with, step_of
from evaltune.search.proposers.weakness import Weakness
from evaltune.spec.candidate import ORIGINAL
from evaltune.spec.identity import digest
from evaltune.tasks import together

_ATTEMPTS_RECALLED = 6
# Small models have short contexts and read slowly.
_FEEDBACK_CHARS, _SMALL_FEEDBACK_CHARS = 24_000, 4000
# The Applier needs only enough of the Critic's cases to see what the advice means.
_APPLIER_CASES = 5
# Of a text that no failing case was seen to use, beside 1 for one that all of them use.
_LEAST_WEIGHT = 0.05
_DUPLICATE = "another trial of its wave has the same text"


@dataclass
class _Chains:
    """The rewrites so far for one agent: the lead, or a cheaper setting that falls short."""

    blame: Blame
    attempts: deque[str] = field(default_factory=lambda: deque(maxlen=_ATTEMPTS_RECALLED))
    # Under `chain: momentum`, by path: the lead's text, and the text and results of the last attempt, if it lost to it.
    last_lost: dict[str, tuple[str, str, Sequence[Scored]]] = field(default_factory=dict)


@dataclass(frozen=True)
class _Question:
    """What the Critic is asked for one rewrite of a wave."""

    # Tells its calls from identical ones.
    number: int
    path: str
    text: str
    # The texts that the Critic may blame instead.
    others: Sequence[str]
    feedback: str
    failures: Sequence[Scored]
    # If there are any, the Critic is not asked, and the Applier writes a line on each.
    topics: Sequence[Topic]


class TextualProposer(PhaseProposer):
    phase = "textual"

    def __init__(
        self,
        context: Context,
        complete: Complete,
        keys: Mapping[Variant, str] | None = None,
        settings: Mapping[str, Any] | None = None,
        *,
        is_small: bool = False,
    ) -> None:
        """`keys` gives the ledger key of each call that `complete` has made.

        `settings` holds the original's `model.name` and the prompts of its steps, whether or not they are axes.
        `is_small` says that the proposer's model is known to be a small one.
        """
        self._keys, self._settings = {} if keys is None else keys, settings or {}
        self._context, self._complete = context, complete
        self._feedback_chars = _SMALL_FEEDBACK_CHARS if is_small else _FEEDBACK_CHARS
        self._weakness = Weakness(is_small=is_small)
        self._max_chars = {axis.path: axis.limit(context.original[axis.path]) for axis in context.spec.axes.textual}
        # By path: the user's text, and the lines that rewrites have brought. Notes never replace these.
        self._wording: dict[str, str] = {path: context.original[path] for path in self._max_chars}
        self._by_settings: dict[str, _Chains] = defaultdict(self._new_chains)
        self._phase_trials = 0
        # Of the agent that the last wave was for.
        self._lead = Lead(ORIGINAL, context.original, (), 1.0)
        self._chains = self._by_settings[digest({})]
        self._asked: set[str] = set()
        self._tries: Counter[str] = Counter()
        # Texts that failed on every case, and how. That is not chance, so they are not raced again.
        self._broken: dict[str, str | None] = {}

    async def begin(self, lead: Lead, cycle: int, trials: int) -> None:
        self._phase_trials = trials
        for chains in self._by_settings.values():
            chains.blame.begin(trials)
            chains.last_lost.clear()

    async def ask(self, lead: Lead, most: int) -> list[Proposal]:
        goal = "quality" if lead.shortfall else self._context.spec.goal
        chains = self._chains = self._by_settings[digest(dict(lead.shortfall.settings) if lead.shortfall else {})]
        self._lead = lead
        telling = feedback.failing(lead.scores, self._context.loss) if goal == "quality" else lead.scores
        weights = self._weights(lead, telling, goal)
        while telling and (suspects := chains.blame.suspects(weights)):
            wave = [suspects[number % len(suspects)] for number in range(min(most, len(telling)))]
            # All questions are fixed before any is sent, so that the order of the replies changes nothing.
            questions = [
                each for path, count in Counter(wave).items() for each in self._ask_about(path, count, suspects, goal)
            ]
            answered = await self._rewrite_all(questions, goal) if questions else []
            for path in set(wave) - {path for path, _ in answered}:
                chains.blame.finish(path)
            if answered:
                return self._screened([proposal for _, proposal in answered])
        return []

    async def tell(self, trial: Trial) -> None:
        proposal, chains, lead = trial.proposal, self._chains, self._lead
        path, kept = proposal.axis or "", trial.kept
        chains.blame.record(path, self._clear_gain(trial) if kept else 0.0, kept=kept)
        if is_unscored(trial.scores):
            self._broken[digest(dict(proposal.changes))] = trial.problem
        self._weakness.record(trial, lead.values, kept=kept)
        if kept and proposal.gradient is not None:
            earlier = set(lead.values[path].splitlines())
            lines = (line for line in proposal.changes[path].splitlines() if line not in earlier)
            self._wording[path] = "\n".join([self._wording[path], *lines])
        name = f"{path}: " * (len(self._max_chars) > 1)
        if proposal.skipped != _DUPLICATE:
            chains.attempts.append(describe_attempt(trial, name, lead.values[path], lead.scores, self._context.loss))
        if trial.gain is None:
            return
        chains.last_lost.pop(path, None)
        if self._context.spec.textual_phase.chain == "momentum" and not kept and not is_unscored(trial.scores):
            chains.last_lost[path] = lead.values[path], proposal.changes[path], trial.scores

    @cached_property
    def _topics(self) -> Topics:
        return Topics(self._context.splits.train)

    def _new_chains(self) -> _Chains:
        blame = Blame(self._max_chars)
        blame.begin(self._phase_trials)
        return _Chains(blame)

    def _clear_gain(self, trial: Trial) -> float:
        """The race is lenient, so taking the lead does not show that the right text was changed."""
        if trial.outcome == "lead" and self._context.spec.goal != "quality":
            return max(0.0, (trial.standing or 0.0) - self._lead.standing)
        return max(0.0, (trial.gain or 0.0) - (trial.error or 0.0))

    def _ask_about(self, path: str, count: int, suspects: Sequence[str], goal: str) -> Iterator[_Question]:
        """Up to `count` questions, each with its own failures."""
        lead, loss = self._lead, self._context.loss
        rival, text, scores = self._chains.last_lost.get(path) or (None, "", ())
        if rival == lead.values[path]:
            lead = replace(lead, values={**lead.values, path: text}, scores=scores)
        text, scores = lead.values[path], lead.scores
        if lead.shortfall:
            # What the original gets right is known to be within reach. The last cases are shown first.
            reference = {scored.case.id: loss.quality(scored) or 0 for scored in lead.shortfall.original_scores}
            scores = sorted(scores, key=lambda scored: reference.get(scored.case.id, 0.5))
        in_notes = self._weakness.calls_for_notes and goal == "quality"
        for failures in feedback.samples(feedback.failing(scores, loss), count):
            shown = self._feedback(lead, path, goal, failures)
            # If the Critic has answered this very prompt before, the chain would repeat itself.
            if (question := digest(path, text, shown)) not in self._asked:
                self._asked.add(question)
                others = [other for other in suspects if other != path]
                topics = self._topics.choose(text, self._wording[path], failures) if in_notes else []
                yield _Question(len(self._asked), path, text, others, shown, failures, topics)

    async def _rewrite_all(self, questions: Sequence[_Question], goal: str) -> list[tuple[str, Proposal]]:
        """Each proposal, with the path that the Critic was asked about."""
        first_batch = min(len(self._lead.scores), FIRST_BATCH)
        calls = sum(len(question.topics) or 2 for question in questions)
        # A rewrite that there is no money to race is not worth asking for.
        with self._context.planner.step(first_batch * len(questions), Spend(calls=calls)):
            proposals = await together([self._rewrite(question, goal) for question in questions])
        return [(question.path, each) for question, each in zip(questions, proposals, strict=True) if each]

    async def _rewrite(self, question: _Question, goal: str) -> Proposal | None:
        """None if the Critic sees nothing to gain from the text."""
        path, text = question.path, question.text
        rewriter, gradient, summary = Rewriter(self._complete, question.number, self._weakness.is_small), None, None
        try:
            if question.topics:
                original = self._wording[path]
                new_text, summary = await rewriter.add_notes(text, original, question.topics, self._max_chars[path])
                self._weakness.can_write_notes &= not rewriter.refused_notes
            else:
                media = feedback.media_of(question.failures)
                gradient, done = await rewriter.criticize(path, text, question.feedback, goal, question.others, media)
                if other := blamed(gradient, question.others):
                    path, text = other, self._lead.values[other]
                elif done:
                    return None
                failures, chars = question.failures[:_APPLIER_CASES], self._feedback_chars // 4
                cases = feedback.describe_failures(failures, chars, {path: text})
                new_text, summary = await rewriter.apply(
                    text, gradient, cases, self._max_chars[path], is_step=bool(step_of(path)), goal=goal
                )
            if is_step := bool(step_of(path)):
                # Programs often strip their prompt, and would then not send the text that was proved.
                new_text = text.replace(text.strip(), new_text.strip())
            changes, skipped = {path: new_text}, flaw(new_text, text, self._max_chars[path], is_step=is_step)
        except UnusableError as error:
            changes, skipped = {}, str(error)
        replies = tuple(self._keys[variant] for variant in rewriter.suspect if variant in self._keys)
        return Proposal(changes, summary, path, gradient, skipped, bill=rewriter.bill, replies=replies)

    def _screened(self, wave: Sequence[Proposal]) -> list[Proposal]:
        """Marks the texts that have been proposed before."""
        screened, in_wave = [], set()
        for proposal in wave:
            agent, skipped = digest({**self._lead.values, **proposal.changes}), proposal.skipped
            if problem := self._broken.get(digest(dict(proposal.changes))):
                skipped = f"this text has failed before: {problem}"
            if not skipped and agent in in_wave:
                skipped = _DUPLICATE
            in_wave.add(agent)
            self._tries[agent] += not skipped
            if not skipped and self._tries[agent] > 2:
                skipped = "this text has lost twice"
            screened.append(replace(proposal, skipped=skipped, is_rerun=self._tries[agent] > 1))
        return screened

    def _weights(self, lead: Lead, scores: Sequence[Scored], goal: str) -> dict[str, float]:
        """How much each text can matter: by the failing cases that ran its step, or by that step's expense."""
        weights = dict.fromkeys(self._max_chars, 1.0)
        changed = {path.split(".")[1] for path in lead.candidate.patch if path.startswith("steps.")}
        for path in filter(step_of, weights if any(map(steps_of, scores)) else ()):
            calls = [calls_with(path, "", scored) for scored in scores]
            if goal == "quality":
                # A cheaper setting of one step most likely fails in that step.
                unchanged = lead.shortfall and changed and step_of(path) not in changed
                share = sum(map(bool, calls)) / len(scores) / (4 if unchanged else 1)
            else:
                unit = "seconds" if goal == "latency" else "usd"
                whole = sum(getattr(step, unit) for scored in scores for step in steps_of(scored))
                share = sum(getattr(step, unit) for steps in calls for step in steps) / (whole or 1)
            weights[path] = max(_LEAST_WEIGHT, share)
        return weights

    def _feedback(self, lead: Lead, path: str, goal: str, failures: Sequence[Scored]) -> str:
        values, scores, loss = {**self._settings, **lead.values}, lead.scores, self._context.loss
        texts = {key: text for key, text in values.items() if key in self._max_chars or step_of(key)}
        others, chars = {key: text for key, text in texts.items() if key != path}, self._feedback_chars
        sections = []
        if others or lead.shortfall or any(map(steps_of, scores)):
            models = {key: _models(key, text, scores, values.get("model.name")) for key, text in texts.items()}
            sections.append(f"It is written for the model {models[path]}." * bool(models[path]))
            sections.append(feedback.describe_texts(others, models, chars // 2))
            chars -= min(len(sections[-1]), chars // 2)
        sections.append(explain_variables({key: text for key, text in texts.items() if step_of(key)}))
        if shortfall := lead.shortfall:
            sections.append(
                f"To be cheaper or faster, the agent now runs with {orjson.dumps(dict(shortfall.settings)).decode()}. "
                f"That stays. Before, it scored {1 - loss.of(shortfall.original_scores):.2f}. "
                "Make up the difference in as few words as will do."
            )
        if goal != "quality":
            sections.append(feedback.describe_expense(scores))
        sections.append(feedback.describe_scores(scores, loss))
        passed = feedback.describe_passed(scores, failures, loss, chars // 8)
        sections += [feedback.describe_failures(failures, chars - len(passed), texts), passed]
        if attempts := self._chains.attempts:
            sections.append("\n".join(["Earlier attempts, oldest first (a lower loss is better):", *attempts]))
        return "\n\n".join(filter(None, sections))


def _models(path: str, text: str, scores: Sequence[Scored], default: str | None) -> str:
    """Those that were seen to be sent the text. `default` is the one in the agent file."""
    seen = {step.model for scored in scores for step in calls_with(path, text, scored)}
    return ", ".join(sorted(seen)) or ("" if step_of(path) else default or "")
