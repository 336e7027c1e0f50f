"""The proposers that a project's axes call for, in the order of their phases."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any
from uuid import uuid4

from evaltune.agents.response_format import ResponseFormat
from evaltune.errors import InputError
from evaltune.gateway.budget import NOTHING
from evaltune.gateway.gateway import Gateway, GatewayCaller, Scope
from evaltune.models.calls import Call, Reply
from evaltune.models.catalog import Model
from evaltune.models.chat import Completion, Prompt
from evaltune.models.media_tokens import unreadable
from evaltune.report.run_folder import JOURNAL
from evaltune.run.options import SEARCH
from evaltune.run.project import Project
from evaltune.search.context import Context
from evaltune.search.proposal import PhaseProposer
from evaltune.search.proposers.custom import CustomProposer, takes_model
from evaltune.search.proposers.demos import DemosProposer
from evaltune.search.proposers.listed import ListedProposer
from evaltune.search.proposers.numeric import NumericProposer
from evaltune.search.proposers.rewriter import Variant
from evaltune.search.proposers.textual import TextualProposer
from evaltune.search.proposers.traces import text_path
from evaltune.spec.credentials import is_secret_name
from evaltune.spec.identity import digest
from evaltune.spec.schema.base import validate
from evaltune.spec.schema.model import ModelSpec
from evaltune.spec.space import tunable_value
from evaltune.spec.variables import VARIABLE, expand_text
from evaltune_cluster.errors import ClusterError

if TYPE_CHECKING:
    from evaltune_cluster.studies import StudyStorage

_CHARS_PER_TOKEN = 2.5
# Thinking counts against max_tokens. It gets less room when a cap could not reserve the most.
_THINKING_TOKENS = (8000, 4000, 2000, 1000)
# Small models write slowly.
_SMALL_ANSWER_TOKENS = 300
_PROPOSER_TEMPERATURE = 0.7
_CUSTOM_REPLY_CHARS = 10_000


def proposer_model(project: Project) -> Model | None:
    """The Critic's and the Applier's, if there is a textual axis."""
    return _model(project, project.search.proposer, "a textual axis") if project.search.axes.textual else None


def custom_model(project: Project, custom: Any) -> Model | None:
    """That of the user's proposer, if it takes one: its `model_block`, or else the same as the Critic's."""
    if custom is None or not takes_model(custom):
        return None
    written = project.search.proposer
    if (block := getattr(custom, "model_block", None)) is not None:
        key = validate(ModelSpec, block, "the proposer's model_block").api_key
        # Outside the agent file, only a variable's name marks its value as one to keep out of replies and errors.
        if key and not ((variable := VARIABLE.fullmatch(key)) and is_secret_name(variable[1])):
            raise InputError("the proposer's model_block: api_key must name a variable, such as ${MY_API_KEY}.")
        written = project.file.with_settings({(*SEARCH, "proposer"): block}).spec.evaluations.optimizer.proposer
    return sized_for(_model(project, written, "`ask(lead, model)`"), _CUSTOM_REPLY_CHARS)


def _model(project: Project, written: ModelSpec | None, needed_by: str) -> Model:
    """With no block written, the agent's model is used, without the settings that suit only the agent's answers."""
    if not (spec := written or project.spec.model):
        raise InputError(
            f"{project.file.source}: {needed_by} needs a model. Add under evaluations.optimizer:\n"
            "  proposer: {provider: anthropic, name: claude-sonnet-5-6}"
        )
    defaults = {"temperature": _PROPOSER_TEMPERATURE, "top_p": None, "effort": None, "max_tokens": spec.max_tokens}
    return project.catalog.model(spec.with_defaults(**defaults) if written else spec.overruled(**defaults))


def sized_for(model: Model, chars: int) -> Model:
    """The proposer, with room for a reply of `chars` characters."""
    spec = model.spec
    thinking = _THINKING_TOKENS if spec.likely_thinks or spec.effort else (0,)
    most, *leaner = (int(chars / _CHARS_PER_TOKEN) + room for room in thinking)
    return model.sized(min(most, _SMALL_ANSWER_TOKENS)) if spec.provider == "local" else model.sized(most, (*leaner,))


def study_database(project: Project, notify: Callable[[str], None] | None = None) -> "StudyStorage | None":
    """The database for the Optuna studies, if the user has named one. Without `notify`, it is not contacted."""
    file = project.file
    written = file.spec.execution.storage or file.environment.get("EVALTUNE_STORAGE", "")
    if not (url := expand_text(written, file.environment, f"{file.source}: execution.storage")):
        return None
    if "://" not in url:
        raise InputError(f"{file.source}: execution.storage must be a URL, such as postgresql://HOST/DATABASE.")
    from evaltune_cluster.studies import StudyStorage

    storage = StudyStorage(url, file.spec.execution.max_outage, notify)
    try:
        storage.check(connect=notify is not None)
    except ClusterError as error:
        raise InputError(f"{file.source}: execution.storage or EVALTUNE_STORAGE: {error}") from None
    return storage


class _ProposerCaller:
    """Notes the ledger key of each call, by its variant."""

    def __init__(self, caller: GatewayCaller) -> None:
        self._caller = caller
        self.keys: dict[Variant, str] = {}

    async def call(self, call: Call) -> Reply:
        self.keys[call.variant] = self._caller.key(call)
        return await self._caller.call(call)


class Proposers:
    def __init__(self, project: Project, folder: Path, gateway: Gateway, resources: ExitStack) -> None:
        self._project, self._folder, self._gateway, self._resources = (project, folder, gateway, resources)
        self._model = proposer_model(project)
        self._caller = _ProposerCaller(GatewayCaller(gateway, Scope("textual", salt=project.search.seed)))
        # Now, so that a database that cannot be used is found before anything is spent.
        self.storage = self._open_storage() if project.search.axes.numeric else None

    def build(self, context: Context, original: dict[str, Any], custom: Any) -> list[PhaseProposer]:
        """`original` is the context's, and grows by the paths that a custom proposer moves."""
        project, spec = self._project, context.spec
        found: list[PhaseProposer] = [ListedProposer(spec.candidates)] if spec.candidates else []
        if self.storage:
            # Two runs of one id can share a database, from different output folders or from copies of one.
            unique = digest(context.ledger.decide("study", lambda: uuid4().hex[:8]), str(self._folder.resolve()))[:8]
            name = f"{project.spec.name}/{self._folder.name}/{unique}"
            found.append(NumericProposer(spec, self.storage, context.ledger, name))
        if self._model:
            is_small = self._model.spec.provider == "local"
            fixed = {path: project.file.value(path) for path in map(text_path, project.spec.steps)}
            fixed |= {"model.name": project.file.value("model.name")} if project.spec.model else {}
            found.append(TextualProposer(context, self._complete, self._caller.keys, fixed, is_small=is_small))
        if spec.axes.demos:
            show_truth = project.scorecard.truth_is_an_answer
            train, most = context.splits.train, spec.axes.demos.max
            if show_truth and isinstance(schema := project.spec.response_format, dict):
                # A ground truth may hold only the fields that are scored.
                labels = (case.label for case in train if case.label)
                show_truth = ResponseFormat(schema, project.file.source).admits(labels)
            found.append(DemosProposer(train, most, context.loss, spec.seed, show_truth=show_truth))
        return [*found, self._adapt(custom, context, original)] if custom else found

    def _adapt(self, custom: Any, context: Context, original: dict[str, Any]) -> CustomProposer:
        file, model, settings = self._project.file, custom_model(self._project, custom), {}
        caller = _ProposerCaller(GatewayCaller(self._gateway, Scope("custom", salt=context.spec.seed)))
        for path in ("instructions.inline", "demos", *(f"params.{name}" for name in file.written.get("params") or ())):
            with suppress(InputError):
                settings[path] = tunable_value(file, path)

        def admit(patch: Mapping[str, Any]) -> None:
            original.update({path: tunable_value(file, path) for path in patch})
            file.resolve(patch)

        async def send(prompt: Prompt, variant: Variant) -> Completion:
            assert model
            # The gateway lets a call dip into the gate's money. A proposer that loops must not go on to spend it all.
            self._gateway.budget.require(NOTHING)
            return await model.complete(caller, prompt, "proposer", variant)

        return CustomProposer(custom, context, settings, admit, send if model else None, caller.keys)

    def _open_storage(self) -> "StudyStorage":
        import optuna

        from evaltune_cluster.studies import StudyStorage

        self._resources.callback(optuna.logging.set_verbosity, optuna.logging.get_verbosity())
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        warn = partial(self._gateway.events.notice, warning=True)
        storage = study_database(self._project, warn) or StudyStorage((self._folder / JOURNAL).absolute())
        self._resources.callback(storage.close)
        return storage

    async def _complete(self, prompt: Prompt, chars: int, variant: Variant) -> Completion:
        assert self._model
        provider = self._model.spec.provider
        messages = [replace(m, media=tuple(e for e in m.media if not unreadable(e, provider))) for m in prompt.messages]
        prompt = replace(prompt, messages=messages)
        return await sized_for(self._model, chars).complete(self._caller, prompt, "proposer", variant)
