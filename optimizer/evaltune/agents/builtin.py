"""The built-in agent: a model with instructions, demos and tools."""

from dataclasses import dataclass, field

from evaltune.agents.answer import Answer, ToolUse
from evaltune.agents.response_format import ResponseFormat
from evaltune.agents.tools import Toolbox, ToolFailedError
from evaltune.errors import InputError, counted
from evaltune.models.calls import Caller, Failure
from evaltune.models.catalog import Catalog
from evaltune.models.chat import Completion, Message, Prompt, ToolRequest, ToolResult
from evaltune.spec.cases import Case, Turn
from evaltune.spec.identity import digest
from evaltune.spec.schema.agent import AgentSpec
from evaltune.spec.schema.backends import Backend
from evaltune.spec.schema.model import ModelSpec
from evaltune.spec.schema.tools import RetrievalSpec
from evaltune.user_code.standalone.templates import filled, user_message


@dataclass
class _Conversation:
    caller: Caller
    # Only ever appended to: providers refuse a history whose earlier turns have changed.
    messages: list[Message]
    # Of the current turn.
    uses: list[ToolUse] = field(default_factory=list)
    # An ordered set, over all turns.
    retrieved: dict[str, None] = field(default_factory=dict)
    cut_off: bool = False


class BuiltInAgent:
    def __init__(self, spec: AgentSpec, catalog: Catalog) -> None:
        source = catalog.file.source
        backend, model = _backend(spec, catalog)
        self._calls_tools = model.provider != "local"
        for tool in spec.tools:
            if not (self._calls_tools or isinstance(tool, RetrievalSpec)):
                raise InputError(
                    f"{source}: tools[name={tool.name}]: a model of `provider: local` cannot call "
                    f"{tool.type} tools. Remove the tool, or use another provider, such as ollama."
                )
        self._model, self._max_turns = catalog.model(model, _tuned(catalog)), backend.max_turns
        self._toolbox = Toolbox(spec, backend, catalog)
        self._instructions, self._prompt = spec.system_prompt, spec.prompt
        schema = spec.response_format
        self._format = ResponseFormat(schema, source) if isinstance(schema, dict) else None
        self._demos: list[Message] = []
        for demo in spec.demos:
            output = self._format.as_reply(demo.output, model) if self._format else demo.output
            self._demos += [Message("user", user_message(spec.prompt, demo.input)), Message("assistant", output)]

    async def answer(self, case: Case, caller: Caller) -> tuple[Answer, ...]:
        conversation = _Conversation(caller, list(self._demos))
        answers: list[Answer] = []
        for turn in case.turns:
            if answers and answers[-1].failure:
                answers.append(Answer(failure=answers[-1].failure))
                continue
            conversation.uses.clear()
            try:
                text, failure = await self._reply(turn, conversation)
            except ToolFailedError as error:
                text, failure = "", error.failure
            uses, retrieved = tuple(conversation.uses), tuple(conversation.retrieved)
            answers.append(Answer(text, uses, retrieved, failure, cut_off=conversation.cut_off))
        return tuple(answers)

    async def _reply(self, turn: Turn, conversation: _Conversation) -> tuple[str, Failure | None]:
        caller, messages, system = conversation.caller, conversation.messages, self._system(turn)
        question = user_message(self._prompt, turn.inputs or turn.input, self._instructions)
        messages += [Message(each.role, each.text, media=each.media) for each in turn.history if each.role != "system"]
        await self._toolbox.prepare(caller)
        offers = self._toolbox.offers if self._calls_tools else ()
        if not self._calls_tools:
            question = await self._with_passages(question, conversation)
        messages.append(Message("user", question, media=turn.media))
        schema = self._format.schema if self._format else None
        for calls in range(1, self._max_turns + 1):
            prompt = Prompt(system, messages, len(self._demos), schema, offers, system == self._instructions)
            completion = await self._model.complete(caller, prompt, "agent")
            messages.append(completion.message)
            conversation.cut_off = completion.cut_off
            if completion.failure or not completion.tool_requests:
                text, failure = self._finish(completion)
                unheld = offers and self._model.api.schema_disables_tools and not completion.cut_off
                if not (unheld and failure and failure.kind == "unparseable" and calls < self._max_turns):
                    return text, failure
                # It is done with its tools. Without them, it can be held to the schema.
                messages.pop()
                offers = ()
                continue
            if calls < self._max_turns:
                # A tool can have state, so its result belongs to the whole conversation that led to it.
                history = digest(self._model.api.encode(self._model.spec, prompt))
                results = [
                    await self._use(request, conversation, f"{history}/{number}")
                    for number, request in enumerate(completion.tool_requests)
                ]
                messages.append(Message("user", tool_results=tuple(results)))
        return "", Failure(
            "max_turns", f"still calling tools after {counted(self._max_turns, 'model call')} (max_turns)"
        )

    def _system(self, turn: Turn) -> str:
        own = [each.text for each in turn.history if each.role == "system"]
        return "\n\n".join([filled(self._instructions, turn.inputs) if turn.inputs else self._instructions, *own])

    async def _with_passages(self, question: str, conversation: _Conversation) -> str:
        """For a model that cannot call tools, each source is searched with the question itself."""
        parts = []
        for offer in self._toolbox.offers:
            found = await self._use(ToolRequest("", offer.name, {"query": question}), conversation, "")
            parts += [offer.description, found.content]
        return "\n\n".join(filter(None, [*parts, question]))

    async def _use(self, request: ToolRequest, conversation: _Conversation, place: str) -> ToolResult:
        use, output = await self._toolbox.run(request, conversation.caller, place)
        if use:
            conversation.uses.append(use)
        conversation.retrieved |= dict.fromkeys(output.retrieved)
        return ToolResult(request.id, output.text or "(no output)", output.is_error)

    def _finish(self, completion: Completion) -> tuple[str, Failure | None]:
        text, failure = completion.text, completion.failure
        if not failure and not text.strip():
            cause = "it ran out of max_tokens" if completion.cut_off else "the model wrote nothing"
            failure = Failure("empty", f"no answer: {cause}")
        return self._format.read(text) if self._format and not failure else (text, failure)


def _tuned(catalog: Catalog) -> frozenset[str]:
    """The model's settings that the search moves. If one is refused, the baseline's first call shows it."""
    search = catalog.file.spec.evaluations.optimizer
    paths = [*(axis.path for axis in search.axes.numeric), *(path for each in search.candidates for path in each.patch)]
    return frozenset(path.removeprefix("model.") for path in paths if path.startswith("model."))


def _backend(spec: AgentSpec, catalog: Catalog) -> tuple[Backend, ModelSpec]:
    """The one of the `claude` and `openai` blocks that HoloDeck would read, and the model with its effort."""
    model, original, source = spec.model, catalog.file.spec, catalog.file.source
    assert model and original.model
    name, other = ("claude", "openai") if model.is_claude or model.provider == "ollama" else ("openai", "claude")
    if model.provider == original.model.provider and getattr(spec, other) != getattr(original, other):
        raise InputError(f"{source}: `{other}` has no effect on provider {model.provider}. Tune `{name}`.")
    backend: Backend = getattr(spec, name)
    if not backend.effort:
        return backend, model
    if model.effort:
        raise InputError(f"{source}: both model.effort and {name}.effort are set or tuned. Keep one.")
    effort = "xhigh" if (name, backend.effort) == ("openai", "max") else backend.effort
    return backend, model.model_copy(update={"effort": effort})
