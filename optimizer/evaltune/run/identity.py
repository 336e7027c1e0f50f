"""What makes a run the same run. `run` asks before it reuses a result, and `apply` before it installs one.

A run's identity has two halves. Its *parts* are hashes of what the agent file says. Its *dependencies* are the files,
variables and values that the user's code was seen to use, which are known only once that code has run.
"""

from typing import Any, NamedTuple

from evaltune.gateway.ledger import LEDGER
from evaltune.report.run_folder import RunFolder
from evaltune.run.files import source_hashes
from evaltune.run.project import PROPOSER, SERVERS, Project
from evaltune.run.proposers import custom_model, proposer_model
from evaltune.spec.agent_file import AgentFile, function_name
from evaltune.spec.candidate import Candidate
from evaltune.spec.identity import digest
from evaltune.spec.space import Space
from evaltune.user_code.dependencies import changed_since
from evaltune.user_code.fingerprints import Code, Item, codes_of

_ID_CHARS = 12


class Changes(NamedTuple):
    parts: list[str]
    dependencies: list[Item]
    # The run is of format 1, whose parts were hashed in another way.
    upgraded: bool = False

    def __bool__(self) -> bool:
        return bool(self.parts or self.dependencies)

    def __str__(self) -> str:
        if self.upgraded:
            return "the version of evaltune"
        return ", ".join(dict.fromkeys([*self.parts, *["code"] * bool(self.dependencies)]))

    @property
    def reach_answers(self) -> bool:
        """Whether the earlier answers are of no use now."""
        return bool(self.dependencies or {"agent", SERVERS}.intersection(self.parts)) and not self.upgraded

    @property
    def details(self) -> str:
        names = ", ".join(map(str, self.dependencies[:5])) + ", …" * (len(self.dependencies) > 5)
        return f" Your code uses what has changed: {names}." if names else ""


class Identity:
    def __init__(self, project: Project, space: Space, custom_proposer: Any = None) -> None:
        # Every server that the search can reach is part of it.
        for patch in space.extremes:
            project.agent_for(Candidate(patch))
        proposer_model(project)
        custom_model(project, custom_proposer)
        self.parts = project.parts()
        self.codes = codes_of([project.catalog])
        if custom_proposer:
            self.parts[PROPOSER] = digest(self.parts[PROPOSER], function_name(custom_proposer))
            self.codes[PROPOSER] = Code(PROPOSER, project.file, custom_proposer)
        self.fingerprint = digest(self.parts)[:_ID_CHARS]

    def changes_since(self, folder: RunFolder) -> Changes:
        theirs = folder.manifest["parts"]
        parts = [name for name, part in self.parts.items() if theirs.get(name) != part]
        return Changes(parts, changed_since(folder.path / LEDGER, self.codes.values()), folder.manifest["format"] == 1)


def repeats_work(last: RunFolder, changes: Changes, file: AgentFile) -> bool:
    """Whether a new run may pay again for the very work of the `last` one."""
    if changes.upgraded:
        return "cases" not in changes.parts and last.manifest["sources"] == source_hashes(file)
    return changes.parts == [SERVERS] and not changes.dependencies
