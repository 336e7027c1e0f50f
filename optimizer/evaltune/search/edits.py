"""The edits between two texts, by sentence and line, and a three-way merge of them.

No model reads the result before it is scored, and a garbled text often scores as well as a sound one.
So edits that may need each other stay together, and a doubtful merge is refused.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from functools import cached_property
from itertools import chain, count, groupby, product

import regex

# A sentence keeps the space before it, so adding one at the end changes no other.
_BOUNDARY = regex.compile(
    # Neither "1. " nor an abbreviation ends one.
    r"(?<=\D\p{Sentence_Terminal})(?<!\b(?:\p{L}\.\p{L}|Mrs?|Ms|Dr|vs|cf|incl|approx)\.)(?= +[^\s\p{Ll}])"
    r"|(?<=[\u3002\uff01\uff1f])(?=\S)"
    # Nor does a line that is only wrapped.
    r"|(?<=\S)(?=[ \t\r]*\n)(?!(?<=[\p{L},])[ \t\r]*\n[ \t]*\p{Ll})"
)
_WHOLE = regex.compile(r"\p{Sentence_Terminal}\Z")
# A line that is indented, numbered, or starts as the "Input:" and "Output:" of an example do.
_IN_A_BLOCK = regex.compile(r"\s*\n(?:[ \t]+\S|\d+[.)] |[\w*]+(?: [\w*]+)?[:\uff1a])")
_OPENING = regex.compile(r"[\p{Ps}\p{Pi}]|<\w[^<>]*(?<!/)>|(?<!\w)'(?=\w)")
_CLOSING = regex.compile(r"[\p{Pe}\u201d\u00bb]|</\w[^<>]*>|(?<=\S)['\u2019](?!\w)")
_NUMBER = regex.compile(r"^([ \t]*)([0-9]{1,3})(?=[.)] )", regex.MULTILINE)
# A sentence has moved if this share of its runs of characters turns up elsewhere.
_MOVED, _RUN = 0.5, 4

_Sentences = tuple[str, ...]


@dataclass(frozen=True)
class Edit:
    """Puts `new` in place of the sentences `old`, which begin at `start`."""

    start: int
    old: _Sentences
    new: _Sentences
    # The sentences that it may be about. Where lines repeat, a diff cannot tell which of them was added or cut.
    reach: tuple[int, int]
    # Its place among the edits of its text.
    rank: int = field(compare=False)

    @property
    def end(self) -> int:
        return self.start + len(self.old)

    @cached_property
    def is_unbalanced(self) -> bool:
        return _unclosed(self.old) != _unclosed(self.new)

    @cached_property
    def removed(self) -> list[set[str]]:
        return [_runs(sentence) for sentence in self.old]

    @cached_property
    def added(self) -> set[str]:
        return _runs("".join(self.new))


def merge(base: str, ours: str, theirs: str) -> str | None:
    """`base` with the edits of both. None if they change the same sentence, or one builds on what the other cuts."""
    sentences = _sentences(base)
    own, other = _groups(sentences, ours), _groups(sentences, theirs)
    sides = _in_order(own), _in_order(group for group in other if group not in own)
    if any(_clash(one, another) or _clash(another, one) for one, another in product(*sides)):
        return None
    text = _applied(sentences, _interleaved(sides)) + _ending(theirs if _ending(ours) == _ending(base) else ours)
    # Both may have added a fourth item to a list.
    return _renumbered(text) if all(_renumbered(each) == each for each in (ours, theirs)) else text


def without_each_edit(old: str, new: str) -> list[str]:
    """For each edit from `old` to `new`, the text with all the others. Edits that need each other count as one."""
    sentences = _sentences(old)
    groups = _groups(sentences, new)
    return [
        _applied(sentences, _in_order(groups[:index] + groups[index + 1 :])) + _ending(old)
        for index in range(len(groups))
    ]


def _sentences(text: str) -> _Sentences:
    return tuple(_BOUNDARY.split(text.rstrip()))


def _ending(text: str) -> str:
    """Models drop a text's last line break, which is no edit of its last sentence."""
    return text[len(text.rstrip()) :]


def _groups(old: _Sentences, text: str) -> list[frozenset[Edit]]:
    """The edits, with those together that make no sense apart."""
    groups: list[frozenset[Edit]] = []
    for edit in _edits(old, _sentences(text)):
        tied = [group for group in groups if any(_are_tied(edit, other) for other in group)]
        groups = [*(group for group in groups if group not in tied), frozenset([edit]).union(*tied)]
    return groups


def _edits(old: _Sentences, new: _Sentences) -> Iterator[Edit]:
    ranks = count()
    for kind, start, end, first, last in SequenceMatcher(None, old, new, autojunk=False).get_opcodes():
        if kind == "insert":
            up, down = _leeway(new, first, last)
            yield from (
                Edit(start, (), each, (start - up, end + down), next(ranks)) for each in _split(new[first:last])
            )
        elif kind != "equal":
            up, down = _leeway(old, start, end) if kind == "delete" else (0, 0)
            yield Edit(start, old[start:end], new[first:last], (start - up, end + down), next(ranks))


def _leeway(sentences: _Sentences, start: int, end: int) -> tuple[int, int]:
    """How far up and down a passage could slide, and leave the same text if it were cut."""
    up = next(n for n in count() if n == start or sentences[start - n - 1] != sentences[end - n - 1])
    down = next(n for n in count() if end + n == len(sentences) or sentences[start + n] != sentences[end + n])
    return up, down


def _split(passage: _Sentences) -> list[_Sentences]:
    """Its lines, and before them the sentences that go on an earlier line. Or just itself, if it is a block."""
    pieces: list[_Sentences] = []
    for sentence in passage:
        if pieces and (any(_unclosed(pieces[-1])) or (_breaks(pieces[-1][0]) and not _breaks(sentence))):
            pieces[-1] += (sentence,)
        else:
            pieces.append((sentence,))
    # Lines that are not all whole sentences, as in a JSON example or under a heading, only make sense together.
    is_prose = all(_WHOLE.search(piece[-1]) and not _IN_A_BLOCK.match(piece[0]) for piece in pieces)
    return pieces if is_prose else [passage]


def _breaks(sentence: str) -> int:
    """The line breaks before it."""
    return sentence.count("\n", 0, len(sentence) - len(sentence.lstrip()))


def _are_tied(one: Edit, other: Edit) -> bool:
    """Whether they are the two halves of a move, or one may close what the other opens."""
    return (one.is_unbalanced and other.is_unbalanced) or _moves_to(one, other) or _moves_to(other, one)


def _unclosed(passage: _Sentences) -> tuple[int, int, int]:
    """Brackets and tags, straight quotes, and code fences."""
    text = "".join(passage)
    return len(_OPENING.findall(text)) - len(_CLOSING.findall(text)), text.count('"') % 2, text.count("```") % 2


def _moves_to(source: Edit, target: Edit) -> bool:
    return any(
        len(runs & target.added) >= _MOVED * len(runs) and len(runs & target.added) > len(runs & source.added)
        for runs in source.removed
    )


def _runs(text: str) -> set[str]:
    """Runs of characters suit any script."""
    text = " ".join(text.casefold().split())
    return {text[start : start + _RUN] for start in range(max(1, len(text) - _RUN + 1))}


def _clash(one: Edit, other: Edit) -> bool:
    if one.reach[0] < other.reach[1] and other.reach[0] < one.reach[1]:
        return True
    if not one.old or other.old or other.start != one.end:
        return False
    # `other` adds right behind what `one` replaces, perhaps under its heading or on its line.
    if not one.new:
        return _split(one.old + other.new) != _split(one.old) + _split(other.new)
    return not _breaks(other.new[0]) and "".join(one.new).count("\n") > "".join(one.old).count("\n")


def _in_order(groups: Iterable[frozenset[Edit]]) -> list[Edit]:
    return sorted(chain(*groups), key=lambda edit: edit.rank)


def _interleaved(sides: Iterable[Sequence[Edit]]) -> list[Edit]:
    """Of two additions at one place, one to the line comes before a new line, and that before a new paragraph."""
    places = [list(edits) for side in sides for _, edits in groupby(side, lambda edit: (edit.start, edit.end))]
    places.sort(key=lambda edits: (edits[0].start, edits[0].end, _breaks("".join(edits[0].new))))
    return list(chain(*places))


def _applied(sentences: _Sentences, edits: Iterable[Edit]) -> str:
    parts: list[str] = []
    done = 0
    for edit in edits:
        parts += [*sentences[done : edit.start], *edit.new]
        done = edit.end
    return "".join([*parts, *sentences[done:]])


def _renumbered(text: str) -> str:
    """Each list counts on from its first item."""
    last: dict[str, int] = {}

    def following(item: regex.Match[str]) -> str:
        indent, number = item[1], int(item[2])
        last[indent] = last[indent] + 1 if number > 1 and indent in last else number
        return f"{indent}{last[indent]}"

    return str(_NUMBER.sub(following, text))
