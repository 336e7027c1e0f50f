"""A project's source files, and the literals in them."""

import ast
import codecs
import io
import json
import os
import re
import tokenize
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

from evaltune.gateway.ledger import LEDGER
from evaltune.spec.agent_file import AgentFile
from evaltune.spec.files import MB
from evaltune.spec.project_files import project_files
from evaltune.workflows.source import data, javascript, python
from evaltune.workflows.source.literal import Literal, has_reserved
from evaltune.workflows.source.readings import CHANGE, SIGNS, Reading
from evaltune.workflows.source.uses import Use, file_uses, formatted, uses

_LANGUAGES = {
    "python": ".py",
    "jsx": ".js .mjs .cjs .jsx .tsx",
    "typescript": ".ts .mts .cts",
    "yaml": ".yaml .yml",
    "json": ".json",
    "toml": ".toml",
    "text": ".txt .text .md .markdown .mdx .prompt .j2 .jinja .jinja2 .njk .liquid .tmpl .tpl .template .mustache .hbs "
    ".xml .rst",
}
_LANGUAGE_OF = {suffix: language for language, suffixes in _LANGUAGES.items() for suffix in suffixes.split()}
_DATA: dict[str, Callable[[str], Iterable[Literal]]] = {
    "yaml": data.yaml_literals,
    "json": data.json_literals,
    "toml": data.toml_literals,
}
_JINJA = (".j2", ".jinja", ".jinja2")
_CODE = ("python", "jsx", "typescript")
_MARKS = (codecs.BOM_UTF32_LE, "utf-32-le"), (codecs.BOM_UTF16_LE, "utf-16-le"), (codecs.BOM_UTF16_BE, "utf-16-be")
_WORD_PAIR = re.compile(r"(?<!\w)(?=(\w+ \w+))")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    language: str
    text: str
    encoding: str
    # Its byte-order mark, if it has one.
    mark: bytes = b""

    @classmethod
    def read(cls, path: Path, language: str) -> "SourceFile | None":
        with suppress(OSError, ValueError, SyntaxError):
            if path.stat().st_size > MB:
                return None
            content = path.read_bytes()
            known = (each for each in (*_MARKS, (codecs.BOM_UTF8, "utf-8")) if content.startswith(each[0]))
            mark, encoding = next(known, (b"", json.detect_encoding(content)))
            if language == "text" and mark == codecs.BOM_UTF8:
                # Most programs send it as the text's first character.
                mark = b""
            if language == "python" and not mark:
                encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
            file = cls(path, language, content.removeprefix(mark).decode(encoding), encoding, mark)
            return file if file.content == content and not has_reserved(file.text) else None
        return None

    @property
    def content(self) -> bytes:
        return self.mark + self.text.encode(self.encoding)

    @cached_property
    def tree(self) -> ast.Module | None:
        return python.parse(self.text) if self.language == "python" else None

    @cached_property
    def literals(self) -> list[Literal]:
        if self.language == "python":
            return list(python.literals(self.text, self.tree)) if self.tree else []
        if self.language in _CODE:
            return list(javascript.literals(self.text, jsx=self.language == "jsx"))
        if self.language == "text":
            return [
                Literal(self.text, 0, len(self.text), lambda value: [value], context=[self.path.name.partition(".")[0]])
            ]
        return list(_DATA[self.language](self.text))

    def place(self, position: int) -> str:
        line = self.text.count("\n", 0, position) + 1
        return f"{os.path.relpath(self.path)}:{line}"

    def with_value(self, literal: Literal, value: str | float) -> "SourceFile | None":
        """None unless the new file reads back with this value there, and with every other literal as it was."""
        index, wanted = self.literals.index(literal), literal.expanded(value)
        others = sorted(repr(each.expanded(each.value)) for each in self.literals if each is not literal)
        for text in self._edits(literal, value):
            with suppress(UnicodeError):
                # Python has an escape for what its file's encoding lacks.
                errors = "backslashreplace" if self.language == "python" else "strict"
                edited = replace(self, text=text.encode(self.encoding, errors).decode(self.encoding))
                read = [each.expanded(each.value) for each in edited.literals]
                if index < len(read) and read.pop(index) == wanted and sorted(map(repr, read)) == others:
                    return edited
        return None

    def _edits(self, literal: Literal, value: str | float) -> Iterator[str]:
        if self.language == "yaml":
            yield from data.yaml_edits(self.text, literal, value)
        # A text file's line ends are part of its value.
        line_end = "\r\n" if "\r\n" in self.text and self.language != "text" else "\n"
        for written in literal.spellings(value):
            yield self.text[: literal.start] + written.replace("\n", line_end) + self.text[literal.end :]


class Sources:
    """The files in which a program's prompts can stand."""

    def __init__(self, agent: AgentFile, was_read: Callable[[Path], bool] = lambda _: True) -> None:
        self.was_read, spec = was_read, agent.spec
        names = [spec.test_cases_file, agent.instructions_name, *spec.evaluations.optimizer.split_files.values()]
        skipped = {(agent.root / name).resolve() for name in names if isinstance(name, str)}
        skipped |= {agent.path.resolve()} if agent.path else set()
        self.files: dict[Path, SourceFile] = {}
        for path in (path for root in _roots(agent) for path in _own_files(root)):
            language = _LANGUAGE_OF.get(path.suffix.lower())
            if language and path not in skipped and (file := SourceFile.read(path, language)):
                self.files[path] = file

    def near(self, texts: Iterable[str]) -> list[SourceFile]:
        """The files that may hold one of these texts. Parsing all of a large project would take long."""
        pairs = [set(_WORD_PAIR.findall(text)) for text in texts]
        wanted = set[str]().union(*pairs)
        return [
            file
            for file in self.files.values()
            if not all(pairs) or "\\u" in file.text or not wanted.isdisjoint(_WORD_PAIR.findall(file.text))
        ]

    def likely(self, file: SourceFile, literal: Literal, readings: list[Reading], *, is_whole: bool) -> list[Reading]:
        """Those of `readings` that the code may give the literal."""
        found = self.uses(file, literal)
        if None in found and self._is_changed(file, literal):
            return []
        shown = self._signs | ({"bom", "newlines"} if file.language == "text" else set())
        shown |= {"jinja", "chomp"} if file.path.suffix in _JINJA else set()
        if "format" in shown and not self._may_format(file, literal):
            shown = shown - {"format"}
        kept = [each for each in readings if each.operations in found or (None in found and each.operations <= shown)]
        # Any text is still a part of the prompt with its ends stripped, so that is no sign that they are.
        if kept or None not in found or not is_whole:
            return kept
        # A library may have stripped it, or filled it in.
        syntaxes = {"plain", *shown, *(name for use in found for name in use or ())}
        return [each for each in readings if each.syntax in syntaxes] or readings

    def uses(self, file: SourceFile, literal: Literal) -> set[Use]:
        if file.language == "python":
            return uses(literal.node, self._modules_with)
        if file.language != "text" or sum(path.name == file.path.name for path in self.files) > 1:
            return {None}
        # How the file is opened decides whether its line ends and its byte-order mark are sent.
        openings = (), ("bom",), ("newlines",), ("bom", "newlines")
        found = file_uses(file.path.name, self._modules_with)
        return {None if use is None else use.union(opening) for use in found for opening in openings}

    def _is_changed(self, file: SourceFile, literal: Literal) -> bool:
        """For a text that cannot be followed: whether a change comes right after it, its variable, key or file."""
        change = rf"(\.\w+\([^()]*\))*?({CHANGE})"
        names = [rf"\b{re.escape(literal.variable)}"] if literal.variable else []
        if file.language in _CODE and re.compile(change).match(file.text, literal.end):
            return True
        if file.language in _DATA and literal.key:
            names.append(rf"""\b{re.escape(literal.key.rpartition(".")[2])}(["']\])?""")
        if file.language == "text":
            names.append(rf"""{re.escape(file.path.name)}["'`]([^()\n]*utf-?8[^()\n]*)?\)+""")
        code = [each.text for each in self.files.values() if each.language in _CODE]
        return any(re.search(name + change, text) for name in names for text in code)

    def _may_format(self, file: SourceFile, literal: Literal) -> bool:
        """Not if each `format` in the code is seen to fill in another literal, file or key."""

        def names(file: SourceFile, literals: Iterable[Literal]) -> set[str]:
            if file.language == "text":
                return {file.path.name.partition(".")[0]}
            return {each.key.rpartition(".")[2] for each in literals}

        own = names(file, [literal]) | ({*literal.key.split("."), literal.variable} - {""})
        others = {name for each in self.files.values() if each.language == "text" for name in names(each, ())}
        others = (others | names(file, file.literals)) - own - {""}
        for code in (each for each in self.files.values() if each.language in _CODE):
            if signs := len(re.findall(SIGNS["format"], code.text)):
                subjects = list(formatted(code.tree)) if code.tree else []
                if len(subjects) < signs or any(s is not None and (s & own or not s & others) for s in subjects):
                    return True
        return False

    @cached_property
    def _signs(self) -> set[str]:
        code = [file.text for file in self.files.values() if file.language in _CODE]
        return {name for name, sign in SIGNS.items() if any(map(re.compile(sign).search, code))}

    def _modules_with(self, name: str) -> Iterator[ast.Module]:
        return (file.tree for file in self.files.values() if name in file.text and file.tree)


def _roots(agent: AgentFile) -> list[Path]:
    """The agent file's folder, and the program's if that lies outside it."""
    target = agent.spec.target
    words = [str(target.python).rpartition(":")[0], *(target.command or ())] if target else []
    scripts = [(agent.root / word).resolve() for word in words if _LANGUAGE_OF.get(Path(word).suffix) in _CODE]
    return [agent.root, *(path.parent for path in scripts if path.is_file() and not path.is_relative_to(agent.root))]


def _own_files(root: Path) -> Iterator[Path]:
    """Without what git ignores, what evaltune wrote, and what a link leads to outside the project."""

    @cache
    def rules(folder: Path) -> GitIgnoreSpec:
        with suppress(OSError, ValueError):
            if (folder / LEDGER).exists():
                return GitIgnoreSpec.from_lines(["*"])
            return GitIgnoreSpec.from_lines((folder / ".gitignore").read_text(errors="replace").splitlines())
        return GitIgnoreSpec.from_lines([])

    for path in map(Path.resolve, project_files(root)):
        if path.is_relative_to(root):
            folders = (folder for folder in path.parents if folder.is_relative_to(root))
            verdicts = (rules(folder).check_file(path.relative_to(folder).as_posix()).include for folder in folders)
            if not next((verdict for verdict in verdicts if verdict is not None), False):
                yield path
