"""A proposer that cannot rewrite a text, but can say what a few similar cases have in common."""

import re
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

import evaltune
from evaltune.models import local
from evaltune.search.proposers.notes import Topic, with_notes
from tests.support.command import rows
from tests.support.router import TOPICS, agent, router, tickets, topic_of, write_project
from tests.support.server import Say

DRAFT = "Route each ticket of our help desk to the team that is best placed to solve it, and name only that team."
DRAFT += " Rule for sales too."


def line(text):
    return {"edits": [{"new_text": text}]}


def weak(write=lambda topic: line(f"Rule for {topic}."), fallback="billing"):
    """Its rewrites are about something else. Without a rule for a ticket, the agent answers `fallback`."""

    def respond(request):
        if request.role == "critic":
            return {"gradient": "Be accurate.", "done": False}
        if request.role == "applier":
            if "summary" in request.schema["required"]:
                return {"new_text": "The agent should be accurate.", "summary": "Accuracy."}
            return write(re.findall(r"is about (\w+)", request.input)[-1])
        if "Mostly billing" in request.system:
            return "billing" if topic_of(request.input) in TOPICS[:3] else router(request)
        return router(request).replace("other", fallback)

    return respond


@pytest.fixture
def run(server, tmp_path):
    def run(handler, trials, cases=72, max_chars=2000):
        server.handler = handler
        search = {"axes": {"textual": [{"path": "instructions.inline", "max_chars": max_chars}]}, "max_cycles": 1}
        top = {"instructions": {"inline": DRAFT}, "model": agent(server.url)["model"] | {"temperature": 0}}
        file = write_project(
            tmp_path, agent(server.url, top=top, textual_phase={"max_trials": trials}, **search), cases
        )
        result = evaltune.optimize(file, workers=0)
        return result, rows(result.folder / "trials.jsonl")

    return run


def added(trial):
    first, *lines = trial["patch"]["instructions.inline"].split("\n")
    assert first == DRAFT
    return lines


def test_once_it_has_thrown_the_text_away_it_writes_a_line_for_each_label(run, server):
    result, (thrown_away, notes, *_) = run(weak(), 2)

    assert thrown_away["outcome"] == "dropped" and result.verdict == "improved"
    assert added(notes) == [f"- {topic}: Rule for {topic}." for topic in sorted(TOPICS)]
    billing = server.of_role("applier")[1].input
    assert re.search(r'must not get the answer "billing":\n- Ticket <\d+> is about (\w+)\. \(it is "\1"\)', billing)


def test_the_line_of_a_label_that_is_given_too_often_is_taken_out(run):
    _, trials = run(weak(lambda topic: line("Mostly billing." if topic == "billing" else f"Rule for {topic}.")), 3)

    assert trials[2]["outcome"] == "lead" and added(trials[2]) == added(trials[1])[1:]


@pytest.mark.parametrize("text", ["Route it.\r\n- login: access.\r\nBe brief.", "Route it.\n- login: access. "])
def test_a_note_never_replaces_the_users_own_line_on_its_label(text):
    noted = with_notes(text, text, [(Topic("login"), "Passwords."), (Topic("login"), "Lockouts.")], 2000)

    assert noted.startswith(text) and noted.splitlines()[len(text.splitlines()) :] == ["- login: Lockouts."]


def test_nor_a_line_that_a_rewrite_has_brought(run):
    better, respond = f"{DRAFT}\n- login: Rule for login, which is about access.", weak()

    def first_well(request):
        is_first = request.role == "applier" and "about access" not in request.input
        return (
            {"new_text": better, "summary": "Logins."} if is_first and "summary" in request.system else respond(request)
        )

    _, (_, _, notes) = run(first_well, 3, cases=36)

    assert notes["patch"]["instructions.inline"].startswith(f"{better}\n- billing: ")


def test_without_labels_it_writes_lines_about_a_few_failures(run):
    cases = [row | {"ground_truth": f"{row['ground_truth']} {row['name']}"} for row in tickets(72)]
    respond = weak(fallback="No idea")

    def in_free_text(request):
        reply = respond(request)
        return f"{reply} t{re.search('[0-9]+', request.input)[0]}" if request.role == "agent" else reply

    result, trials = run(in_free_text, 4, cases)

    assert result.verdict == "improved"
    assert all(re.fullmatch(r"Rule for \w+\.", each) for each in added(trials[-1]))


def test_a_bad_line_is_left_out_and_the_others_are_tried(run):
    replies = {
        "billing": line("Rule for billing.'}]} And so on."),
        "login": line("Rule for {name}."),
        "outage": Say('{"edits": [{"new_text": "Rule for', stop="length"),
        "refund": line("Bitte leiten Sie alle Erstattungen immer an die Buchhaltung weiter."),
        "sales": line("Rule for sales." + " More." * 40),
        "shipping": line("shipping: Rule for shipping."),
    }

    _, trials = run(weak(replies.get), 2, max_chars=300)

    assert added(trials[1]) == ["- billing: Rule for billing.", "- shipping: Rule for shipping."]


def test_one_that_gives_a_whole_text_for_a_line_is_asked_for_rewrites_from_then_on(run):
    _, trials = run(weak(lambda topic: {"new_text": "Be quick.", "summary": "Speed."}), 4)

    assert trials[1]["patch"] == {"instructions.inline": "Be quick."}
    assert [bool(trial["gradient"]) for trial in trials] == [True, False, True, True]


def test_after_four_sets_of_lines_have_lost_it_may_rewrite_again(run, server):
    _, trials = run(weak(lambda topic: line(f"Mind point {len(server.requests)}.")), 6)

    assert [bool(trial["gradient"]) for trial in trials] == [True, False, False, False, False, True]


@pytest.mark.parametrize(
    ("provider", "chars", "form"), [("local", 600, "new_text"), ("local", 601, "edits"), ("openai", 601, "new_text")]
)
def test_a_local_proposer_is_asked_for_edits_above_600_characters(server, tmp_path, monkeypatch, provider, chars, form):
    def respond(request):
        if request.role != "applier" or "summary" not in request.schema["required"]:
            return weak(lambda topic: line(f"Mind point {len(server.requests)}."))(request)
        edits = [{"old_text": "Rule for sales too.", "new_text": "Rule for refund."}]
        return {"edits": edits, "summary": "Refunds."}

    served = SimpleNamespace(base_url=f"{server.url}/v1", api_key="local")
    monkeypatch.setattr(local, "serve", lambda name, notify: nullcontext(served))
    monkeypatch.setattr(local, "check_installed", lambda: None)
    server.handler, text = respond, (DRAFT + " Be brief." * 60)[:chars]
    proposer = {"proposer": {"provider": "local", "name": "small"}} if provider == "local" else {}
    # A local proposer may rewrite only after four sets of notes have lost.
    search = {"max_cycles": 1, "textual_phase": {"max_trials": 5 if proposer else 1}, **proposer}
    file = write_project(tmp_path, agent(server.url, top={"instructions": {"inline": text}}, **search), 120)

    last = rows(evaltune.optimize(file, workers=0).folder / "trials.jsonl")[-1]

    assert server.of_role("applier")[-1].schema["required"] == [form, "summary"]
    assert last["patch"] == {"instructions.inline": text.replace("Rule for sales too.", "Rule for refund.")}


@pytest.mark.parametrize(
    ("start", "closing"),
    [
        ("Route the ticket.", "\nAnswer:"),
        ("Route the ticket.", "\n\nTicket:\n{{ticket}}\n\nTeam: "),
        ("Route the ticket.\r\nBe brief.", "\r\nTicket: {ticket}\r\n"),
        ("Route {{ticket}} like this:", ""),
    ],
)
def test_notes_go_above_a_texts_input_and_closing_cue(start, closing):
    text, end = start + closing, "\r\n" if "\r" in start else "\n"
    notes = [(Topic("sales"), "Offers."), (Topic(None), "Name one team."), (Topic("sales"), "Prices.")]
    assert with_notes(text, text, notes, 2000) == end.join([start, "Name one team.", "- sales: Prices."]) + closing
