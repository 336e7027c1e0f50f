"""How the lead and the original differ, case by case and label by label."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

Row = dict[str, Any]

# With more, one answer in a cell of a matrix would be too small to read.
_MOST_MATRIX_LABELS = 10


def case_gain(pair: Row) -> float:
    before, after = pair["original"]["quality"], pair["lead"]["quality"]
    return 0.0 if None in (before, after) else round(after - before, 9)


def changed_cases(pairs: Sequence[Row], sign: Literal[1, -1]) -> list[Row]:
    """Those that score higher, or lower. The largest changes come first, and among equals those of test."""
    changed = (pair for pair in pairs if pair["lead"]["quality"] != pair["original"]["quality"])
    found = [(gain, pair) for pair in changed if (gain := sign * case_gain(pair)) > 0]
    return [pair for _, pair in sorted(found, key=lambda each: (-each[0], each[1]["split"] != "test"))]


@dataclass(frozen=True)
class Confusion:
    """Counts by (expected, answered)."""

    original: Counter[tuple[str, str]]
    lead: Counter[tuple[str, str]]

    @classmethod
    def of(cls, pairs: Sequence[Row]) -> "Confusion":
        return cls(*(Counter((e, a) for p in pairs for e, a in p[who]["labels"]) for who in ("original", "lead")))

    @property
    def expected(self) -> list[str]:
        return sorted({label for label, _ in self.original + self.lead})

    @property
    def strays(self) -> list[str]:
        """Answers that no case expects."""
        return sorted({label for _, label in self.original + self.lead} - set(self.expected))

    @property
    def fits_matrix(self) -> bool:
        return 0 < len(self.expected) + len(self.strays) <= _MOST_MATRIX_LABELS

    @property
    def mistakes(self) -> list[tuple[str, str, int, int]]:
        """Expected, answered, and how often before and after. The commonest on either side come first."""
        worst = (self.original | self.lead).most_common()
        return [(*key, self.original[key], self.lead[key]) for key, _ in worst if key[0] != key[1]]
