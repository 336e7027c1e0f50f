"""Who hears a command's events."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from optimizer.commands.options import Options
from optimizer.events import Listener
from optimizer.report.terminal import json_lines, progress_display
from optimizer.spec.agent_file import AgentFile


@contextmanager
def listeners(file: AgentFile, options: Options) -> Iterator[list[Listener]]:
    with ExitStack() as stack:
        found: list[Listener] = [options.on_event] if options.on_event else []
        if options.progress in ("json", "json-stderr"):
            found.append(json_lines(sys.stdout if options.progress == "json" else sys.stderr))
        elif options.progress:
            live = options.progress == "auto" and sys.stderr.isatty()
            found.append(stack.enter_context(progress_display(live=live)))
        yield found
