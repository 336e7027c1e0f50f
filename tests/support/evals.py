"""The router's project, written into the test's folder and run without Ray."""

from pathlib import Path

import evaltune
from tests.support.router import agent, topic_of, write_project


def project(url, cases=120, *, model=None, execution=None, top=None, **search):
    """`model` and `execution` are laid over those blocks."""
    file = agent(url, top=top, **search)
    file["model"] |= model or {}
    return write_project(Path(), file | ({"execution": execution} if execution else {}), cases)


def evaluate(url, cases=12, *, on_event=None, **settings):
    return evaltune.evaluate(project(url, cases, **settings), workers=0, on_event=on_event)


def optimize(url, cases=120, *, on_event=None, **settings):
    return evaltune.optimize(project(url, cases, **settings), workers=0, on_event=on_event)


def right(request):
    return topic_of(request.input)
