"""A retrieval index is built on one worker, and the others take it from Ray's object store."""

import json

from tests.agents.test_retrieval import CONTAINS, searcher, store, write_facts
from tests.support.command import cli
from tests.support.server import ModelServer
from tests.support.tools import Embeddings, write_agent

# Each process that cuts the documents into passages leaves its mark.
SPY = """
import os, sys

class Spy:
    def find_spec(self, name, *_):
        if name == "evaltune.agents.tools.retrieval":
            from evaltune.agents.tools.index import Index
            cut = Index._cut
            Index._cut = lambda index: (open({log!r}, "a").write(f"{{sys.argv[0]}}\\n"), cut(index))[1]

sys.meta_path.insert(0, Spy())
"""


def test_an_index_is_built_once_and_not_on_the_driver(tmp_path, monkeypatch):
    (tmp_path / "spy").mkdir()
    (tmp_path / "spy/sitecustomize.py").write_text(SPY.format(log=str(log := tmp_path / "built")))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path / "spy"))
    embeddings = Embeddings()
    with ModelServer(searcher, routes=[embeddings.route]) as server:
        path = write_agent(tmp_path, server.url, [store(top_k=2)], write_facts(tmp_path, 40), metrics=CONTAINS)
        done = cli("eval", path, "--workers", 2, "--json")
    assert json.loads(done.stdout)["loss"] == 0, done.stderr
    [builder] = log.read_text().splitlines()
    assert builder.endswith("default_worker.py")
    assert len(embeddings.texts) == len(set(embeddings.texts)) == 80 + 40
