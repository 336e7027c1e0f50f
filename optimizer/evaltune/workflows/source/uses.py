"""Follows a Python literal through variables and functions, to see what is done to it before it is sent."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import PurePosixPath

from evaltune.workflows.source.python import key_of, name_of, parent_of
from evaltune.workflows.source.readings import CHANGE

# What is done on one way from the literal to a model, as `readings` names it. None if the way cannot be followed.
Use = frozenset[str] | None

_METHODS = {"format": "format", "format_map": "format", "replace": "marks"} | {
    name: name for name in ("strip", "lstrip", "rstrip")
}
_FUNCTIONS = {"dedent": "dedent", "cleandoc": "cleandoc"}
# LangChain's, which take the text for a format string.
_PROMPT_TEMPLATES = ("from_messages", "from_template", "PromptTemplate", "ChatPromptTemplate")
# These send or hold a text as it is.
_SENDERS = (
    *("create", "stream", "parse", "invoke", "ainvoke", "astream"),
    *("generate_content", "generate_content_stream", "GenerateContentConfig"),
)
_MESSAGES = ("SystemMessage", "HumanMessage")
# Under these keywords, they take a text as it is, or strip it.
_AGENTS = ("Agent", "create_agent")
_KEYWORDS = ("instructions", "system_prompt", "system_instruction", "system")
_OPENERS = ("open", "Path", "join")
_IGNORED = ("print", "len", "debug", "info", "warning")
_PASSING = ast.IfExp | ast.BoolOp | ast.FormattedValue | ast.JoinedStr | ast.List | ast.Tuple | ast.Dict | ast.keyword
_LOOKUPS = ("getattr(", "globals(", "locals(", "vars(", "__dict__", "getmembers(")
_MOST_HOPS = 40


def uses(node: ast.AST, modules_with: Callable[[str], Iterator[ast.Module]]) -> set[Use]:
    """`modules_with` gives the project's modules that mention a name. Empty for a text that is never sent."""
    return set(_Follower(modules_with).follow(node, frozenset()))


def file_uses(name: str, modules_with: Callable[[str], Iterator[ast.Module]]) -> set[Use]:
    """Of a file's text, from each place that names the file, as in `(HERE / "a.md").read_text()`."""
    found: set[Use] = set()
    for node in (node for tree in modules_with(name) for node in ast.walk(tree)):
        if isinstance(node, ast.Constant) and PurePosixPath(str(node.value)).name == name:
            path: ast.AST = node
            while (
                isinstance(parent := parent_of(path), ast.BinOp) or name_of(getattr(parent, "func", node)) in _OPENERS
            ):
                path = parent
            found |= uses(parent_of(parent), modules_with) if name_of(parent) in ("read", "read_text") else {None}
    return found or {None}


def formatted(tree: ast.Module) -> Iterator[set[str] | None]:
    """For each call of `format`: the file names and keys that lead to its text. None if that is a literal."""
    assigned: dict[str, list[ast.expr]] = defaultdict(list)
    for node in ast.walk(tree):
        if isinstance(node, ast.Assign):
            assigned[name_of(node.targets[0])].append(node.value)
        elif isinstance(node, ast.arg):
            assigned[node.arg].append(ast.Name(node.arg))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node.attr in ("format", "format_map"):
            values = assigned.get(node.value.id, []) if isinstance(node.value, ast.Name) else []
            subject = values[0] if len(values) == 1 else node.value
            texts = (str(each.value) for each in ast.walk(subject) if isinstance(each, ast.Constant))
            names = {PurePosixPath(text).name.partition(".")[0] for text in texts}
            yield None if isinstance(subject, ast.Constant) else names


class _Follower:
    def __init__(self, modules_with: Callable[[str], Iterator[ast.Module]]) -> None:
        self._modules_with, self._hops = modules_with, 0
        # Those under which the text has been put into a dict.
        self._keys: set[str | None] = set()

    def follow(self, node: ast.AST, done: frozenset[str]) -> Iterator[Use]:
        parent = parent_of(node)
        if isinstance(parent, ast.BinOp) and isinstance(parent.op, ast.Mod) and parent.left is node:
            yield from self._filled(parent, done | {"percent"})
        elif _is_changed(parent):
            return
        elif isinstance(parent, _PASSING | ast.BinOp):
            self._keys.add(key_of(node, parent))
            yield from self.follow(parent, done)
        elif isinstance(parent, ast.Attribute) and parent.attr in _METHODS:
            after = self._filled if _METHODS[parent.attr] == "format" else self.follow
            yield from after(parent_of(parent), done | {_METHODS[parent.attr]})
        elif isinstance(parent, ast.Assign | ast.AnnAssign):
            target = parent.targets[0] if isinstance(parent, ast.Assign) else parent.target
            scope = _function_around(parent) if isinstance(target, ast.Name) else None
            found = list(self._named(name_of(target), scope, done))
            # A library may read a class's or an object's attribute, and code may look a constant up by its name.
            is_constant = isinstance(target, ast.Name) and not isinstance(parent_of(parent), ast.ClassDef)
            is_plain = is_constant and not any(any(self._modules_with(lookup)) for lookup in _LOOKUPS)
            yield from found or ([] if is_plain else [None])
        elif isinstance(parent, ast.Subscript) and parent.value is node and not isinstance(parent.slice, ast.Slice):
            key = parent.slice.value if isinstance(parent.slice, ast.Constant) else None
            if not isinstance(key, str) or key in self._keys:
                yield from self.follow(parent, done)
        elif isinstance(parent, ast.Call):
            yield from self._argument(node, parent, done)
        else:
            yield None

    def _filled(self, node: ast.AST, done: frozenset[str]) -> Iterator[Use]:
        """A text is filled in once, so losing track of it after that leaves no doubt about its syntax."""
        for use in self.follow(node, done):
            yield from [done, done | {"strip"}] if use is None else [use]

    def _named(self, name: str, scope: ast.AST | None, done: frozenset[str]) -> Iterator[Use]:
        self._hops += 1
        if not name or self._hops > _MOST_HOPS:
            yield None
            return
        for tree in [scope] if scope else self._modules_with(name):
            for node in ast.walk(tree):
                if isinstance(node, ast.alias) and node.name == name and node.asname:
                    yield None
                if name_of(node) == name and isinstance(getattr(node, "ctx", None), ast.Load):
                    yield from self.follow(node, done)

    def _argument(self, node: ast.AST, call: ast.Call, done: frozenset[str]) -> Iterator[Use]:
        name = name_of(call.func)
        functions = [] if name in _SENDERS and isinstance(call.func, ast.Attribute) else self._functions(name)
        if name in _FUNCTIONS:
            yield from self.follow(call, done | {_FUNCTIONS[name]})
        elif name == "join" and isinstance(node, ast.List | ast.Tuple):
            yield from self.follow(call, done)
        elif functions:
            for function in functions:
                yield from self._named(_parameter(node, call, function), function, done)
        elif name in _PROMPT_TEMPLATES:
            yield None if any(keyword.arg == "template_format" for keyword in call.keywords) else done | {"format"}
        elif name in _SENDERS + _MESSAGES:
            yield done
        elif isinstance(node, ast.keyword) and node.arg in _KEYWORDS and name in _AGENTS:
            yield from (done, done | {"strip"})
        elif name not in _IGNORED:
            yield None

    def _functions(self, name: str) -> list[ast.FunctionDef | ast.AsyncFunctionDef]:
        nodes = (node for tree in self._modules_with(f"def {name}(") for node in ast.walk(tree))
        return [
            node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name
        ]


def _is_changed(parent: ast.AST) -> bool:
    match parent:
        case ast.Attribute(attr=method) if isinstance(call := parent_of(parent), ast.Call):
            return bool(re.match(CHANGE, f".{method}({', '.join(map(ast.unparse, call.args))}"))
        case ast.Call(func=ast.Attribute(attr="sub"), args=[ast.Constant(value=str(pattern)), *_]):
            return bool(re.match(CHANGE, f".replace(/{pattern}"))
    return False


def _parameter(argument: ast.AST, call: ast.Call, function: ast.FunctionDef | ast.AsyncFunctionDef) -> str:
    names = [each.arg for each in (*function.args.posonlyargs, *function.args.args) if each.arg not in ("self", "cls")]
    if isinstance(argument, ast.keyword):
        return str(argument.arg) if argument.arg in [*names, *(each.arg for each in function.args.kwonlyargs)] else ""
    return next((name for name, given in zip(names, call.args, strict=False) if given is argument), "")


def _function_around(node: ast.AST) -> ast.AST | None:
    while node and not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
        node = parent_of(node)
    return node
