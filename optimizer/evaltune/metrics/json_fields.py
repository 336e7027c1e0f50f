"""`json_fields`: the share of a JSON answer's leaves that are right."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from decimal import Decimal
from itertools import islice
from typing import Any, NamedTuple

from evaltune.metrics.exact import ExactMetric
from evaltune.metrics.metric import Attempt, Grade
from evaltune.metrics.tokens import read_number
from evaltune.models.calls import Failure
from evaltune.models.json_text import NOT_JSON, as_answer, canonical_json, read_json, write_json
from evaltune.spec.cases import Turn
from evaltune.spec.clipping import clipped
from evaltune.spec.schema.metrics import StandardSpec

_NO_JSON = Failure("unparseable", "the answer is not a JSON object or list")
# The part for fields that no ground truth has, and for those past the limit.
_OTHER, _MOST_FIELDS = "(other)", 200
# Beyond this many, the items of two lists that are not equal are paired in their order.
_MOST_PAIRINGS = 40_000
_MOST_REASONS, _SHOWN_CHARS = 12, 80


class _Leaf(NamedTuple):
    # Such as items[].price.
    field: str
    # None where that side has nothing.
    expected: Any
    given: Any
    right: bool = False


class Mark(NamedTuple):
    field: str
    expected: str
    # None if it is right.
    given: str | None


class JsonFields(ExactMetric):
    takes_lists = True

    def __init__(self, spec: StandardSpec) -> None:
        super().__init__(spec)
        self._ignored, self._fields = frozenset(spec.ignore), set[str]()

    def check_expected(self, expected: str) -> str | None:
        if _structure(expected) is None:
            return (
                f"has ground_truth {expected[:60]!r}, which is not a JSON object or list. "
                "Write it as JSON, with double quotes, or use another metric, such as equality"
            )
        return None

    def observe(self, turn: Turn) -> None:
        if len(self._fields) < _MOST_FIELDS:
            self._fields.update([leaf.field for leaf in self._expected_leaves(turn)][:_MOST_FIELDS])

    def accepts(self, answer: str, expected: str) -> bool:
        return self._equal(expected, answer) or self._equal(read_json(expected), read_json(answer))

    def parts_of_a_failure(self, turn: Turn) -> Mapping[str, float]:
        return dict.fromkeys([leaf.field for leaf in self._expected_leaves(turn) if self._is_known(leaf)], 0.0)

    def _is_known(self, leaf: _Leaf) -> bool:
        return leaf.field in self._fields or not self._fields

    async def compare(self, attempt: Attempt) -> Grade:
        if (answer := _structure(attempt.answer.text)) is None:
            return Grade(0.0, _NO_JSON.message, self.parts_of_a_failure(attempt.turn), failure=_NO_JSON)
        leaves = list(self._compared(_structure(self.expected(attempt.turn)), answer, ""))
        wrong = [_reason(leaf) for leaf in leaves if not leaf.right]
        more = [f"and {len(wrong) - _MOST_REASONS} more"] * (len(wrong) > _MOST_REASONS)
        score = 1 - len(wrong) / len(leaves) if leaves else 1.0
        return Grade(score, "\n".join(wrong[:_MOST_REASONS] + more), self._parts(leaves))

    def marks(self, truth: str, answer: str) -> Iterator[Mark]:
        for leaf in self._compared(_structure(truth), _structure(answer), ""):
            yield Mark(leaf.field, _shown(leaf.expected), None if leaf.right else _shown(leaf.given))

    def _expected_leaves(self, turn: Turn) -> list[_Leaf]:
        return list(self._compared(_structure(self.expected(turn)), None, ""))

    def _parts(self, leaves: list[_Leaf]) -> dict[str, float]:
        by_field = defaultdict(list)
        for leaf in leaves:
            by_field[leaf.field if leaf.field in self._fields else _OTHER].append(leaf.right)
        return {field: sum(rights) / len(rights) for field, rights in by_field.items()}

    def _compared(self, truth: Any, answer: Any, field: str) -> Iterator[_Leaf]:
        """A leaf that either side has counts, so inventing a value costs as much as missing one."""
        # Schemas that must list every field, and Parquet, spell an absent one as null or as empty.
        truth, answer = (None if value in ("", [], {}) else value for value in (truth, answer))
        kinds = {
            type(value) if isinstance(value, dict | list) else None for value in (truth, answer) if value is not None
        }
        if field in self._ignored or not kinds:
            return
        if kinds == {dict}:
            truth, answer = truth or {}, answer or {}
            for key in truth | answer:
                yield from self._compared(truth.get(key), answer.get(key), f"{field}.{key}" if field else key)
        elif kinds == {list}:
            yield from self._paired(truth or [], answer or [], f"{field}[]")
        elif kinds == {None}:
            yield _Leaf(field, truth, answer, None not in (truth, answer) and self._equal(truth, answer))
        else:
            yield from self._compared(truth, None, field)
            yield from self._compared(None, answer, field)

    def _paired(self, truths: list[Any], answers: list[Any], field: str) -> Iterator[_Leaf]:
        """Pairs the items so that the fewest leaves are wrong."""
        spare, missed = defaultdict(list), []
        for item in answers:
            spare[canonical_json(item)].append(item)
        for item in truths:
            if equal := spare.get(canonical_json(item)):
                yield from self._compared(item, equal.pop(), field)
            else:
                missed.append(item)
        extra = [item for items in spare.values() for item in items]
        pairs = dict(zip(range(len(missed)), range(len(extra)), strict=False))
        if 1 < len(missed) * len(extra) <= _MOST_PAIRINGS:
            from scipy.optimize import linear_sum_assignment

            right = [[self._fit(truth, answer, field) for answer in extra] for truth in missed]
            pairs = dict(zip(*(side.tolist() for side in linear_sum_assignment(right, maximize=True)), strict=True))
        for index, item in enumerate(missed):
            yield from self._compared(item, extra[pairs[index]] if index in pairs else None, field)
        for index in sorted(set(range(len(extra))) - set(pairs.values())):
            yield from self._compared(None, extra[index], field)

    def _fit(self, truth: Any, answer: Any, field: str) -> float:
        """Right leaves decide. Fields that both have break a tie, so that the order of a list never does."""
        leaves = self._compared(truth, answer, field)
        return sum(leaf.right + 1e-6 * (None not in (leaf.expected, leaf.given)) for leaf in leaves)

    def _equal(self, truth: Any, answer: Any) -> bool:
        if NOT_JSON in (truth, answer):
            return False
        # Two texts are never numbers: the invoice 007 is not the invoice 7.
        if not (isinstance(truth, str) and isinstance(answer, str)):
            expected, given = self._number(truth), self._number(answer)
            if expected is not None and given is not None and not _has_leading_zero(truth):
                return self.is_close(given, expected)
        return self.normalized(as_answer(truth)) == self.normalized(as_answer(answer))

    def _number(self, value: Any) -> Decimal | None:
        spec = self.spec
        return read_number(as_answer(value), percent=spec.accept_percent, separators=spec.accept_thousands_separators)


def field_names(truths: Iterable[str]) -> list[str]:
    """Those that the first ground truths have."""
    metric = JsonFields(StandardSpec(type="standard", metric="json_fields"))
    fields = (field for truth in islice(truths, _MOST_FIELDS) for field in metric.parts_of_a_failure(Turn("", truth)))
    return [field for field in dict.fromkeys(fields) if field != "[]"][:_MOST_FIELDS]


def _structure(text: str) -> Any:
    value = read_json(text, amid_prose=True)
    return value if isinstance(value, dict | list) else None


def _has_leading_zero(value: Any) -> bool:
    return isinstance(value, str) and value[:1] == "0" and value[1:2].isdigit()


def _shown(value: Any) -> str:
    return "nothing" if value is None else clipped(write_json(value), _SHOWN_CHARS)


def _reason(leaf: _Leaf) -> str:
    return f"{' '.join(leaf.field[:_SHOWN_CHARS].split())}: expected {_shown(leaf.expected)}, got {_shown(leaf.given)}"
