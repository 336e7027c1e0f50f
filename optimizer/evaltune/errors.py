"""The errors that reach users. Each message names the cause and the fix."""

import difflib
from collections.abc import Iterable


class EvaltuneError(Exception):
    """The work could not be done."""

    exit_code = 1


class InputError(EvaltuneError):
    """A file, key or flag is wrong."""

    exit_code = 2


class RunStoppedError(EvaltuneError):
    """Something outside the run ended it."""

    def __str__(self) -> str:
        return f"{self.args[0]}\nWhat was paid for is kept, and the same command resumes."


class StopRequestedError(RunStoppedError):
    """Someone stopped it with `evaltune stop`."""

    # As after Ctrl-C, so that a scheduler can tell it from a failure.
    exit_code = 130


class JudgeRejectedError(EvaltuneError):
    """A judge failed calibration, so nothing that it decides could be trusted."""

    exit_code = 3


def counted(number: int, noun: str, several: str = "") -> str:
    """Such as "1 case" and "1,200 cases". `several` is for what an s does not make plural."""
    return f"{number:,} {noun if number == 1 else several or noun + 's'}"


def suggest(wrong: str, known: Iterable[str]) -> str:
    """The sentence that follows a name that does not exist."""
    names = sorted(set(known))
    if nearest := difflib.get_close_matches(wrong, names, n=1, cutoff=0.5):
        return f"Did you mean '{nearest[0]}'?"
    return f"Choose from: {', '.join(names)}." if names else "Remove it."
