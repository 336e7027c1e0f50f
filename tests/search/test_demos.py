"""Which outputs the demos show."""

import evaltune
from tests.support.command import rows
from tests.support.router import DEMOS, TOPICS, agent, chance, topic_of, write_project

WORKING = "Let me read the ticket with care. Its desk is "


def test_an_agent_that_gains_from_its_own_worked_answers_gets_them_as_demos(tmp_path, server):
    def respond(request):
        shown_how = any(turn.startswith(WORKING) for turn in request.turns[1:-1:2])
        return WORKING + topic_of(request.input) if shown_how or chance(request.input) < 0.4 else "No idea."

    server.handler = respond
    metrics = [{"type": "standard", "metric": "contains"}]
    file = write_project(tmp_path, agent(server.url, metrics=metrics, axes=DEMOS, max_cycles=1))

    result = evaltune.optimize(file, workers=0)

    assert result.verdict == "improved"
    assert all(demo["output"] == WORKING + topic_of(demo["input"]) for demo in result.patch["demos"])
    # Bare ground truths are tried too, and lose here.
    tried = [trial["params"]["demos"] for trial in rows(result.folder / "trials.jsonl")]
    assert any(all(demo["output"] in TOPICS for demo in demos) for demos in tried)
