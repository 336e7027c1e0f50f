"""A rewrite keeps the text's placeholders and its language."""

import pytest

import evaltune
from tests.support.command import rows
from tests.support.evals import project

TEMPLATES = [
    *("{{ customer | title }}", "{{ orders[0] }}", "{{#each items}}{{/each}}", "{{{raw}}}", "{{ .Name }}"),
    *("{{ x | default({}) }}", "{% if vip %}{% endif %}", "{{ 客户 }}", "{{> footer}}", "<%= name %>", "#{name}"),
    *("{0}", "{}", "{x!r}", "{x:>5}", "{total:,.2f}", "{day:%d %B}", "{order[id]}", "{имя}", "{नाम}"),
    *("$name", "$имя", "${user.name}", "%(name)s", "%s", "%.2f", "%1$s", "{n, plural, one {it is} other {they are}}"),
]
PLAIN = [
    'Reply like {"price": "5 EUR", "tags": [], "extra": {}}.',
    'Reply like {"a": {"b": 1}} or {{"a": {{"b": 1}}}}.',
    "Reply like {total: 5} or { 'a': 1 }, with one of {billing, sales} or {yes|no}.",
    "It costs $5, US$12.50, 3$ or $1,000, so write $X.XX.",
    "Take 20% off, 5 % of sales, 100%sure, and see a%2Fb or %Y-%m-%d.",
    r"Put $x + 1$ in \boxed{answer} or \frac{1}{2}, and match \d{4}.",
    'A schema has {"$ref": "#/a"}. If there is nothing, return {}.',
]
FRENCH = "Classez le ticket du client et répondez uniquement par le nom de la file."
ENGLISH = "Classify the customer's ticket and answer with the name of the queue only."
LABELS = "\n".join(f"- {a} {b} not recognised" for a in ("card", "cash", "direct") for b in ("payment", "debit", "fee"))


def trials_of(server, old, rewrites):
    """Each rewrite's trial. None wins, and one more that is always tried gives the run its verdict."""

    def handler(request):
        if request.role == "agent":
            return "billing"
        step = len(server.of_role("critic"))
        if request.role == "critic":
            return {"gradient": f"Edit {step}.", "done": False}
        return {"new_text": [*rewrites, f"{old} 1"][step - 1], "summary": f"Edit {step}."}

    server.handler, count = handler, len(rewrites) + 1
    limits = {"textual_phase": {"max_trials": count, "patience": count}, "max_cycles": 1}
    path = project(server.url, 12, top={"instructions": {"inline": old}}, **limits)
    *found, last = rows(evaltune.optimize(path, workers=0).folder / "trials.jsonl")
    assert len(found) == len(rewrites) and last["outcome"] == "dropped"
    return found


def tried(server, old, rewrites):
    found = zip(rewrites, trials_of(server, old, rewrites), strict=True)
    return [new for new, trial in found if trial["outcome"] != "skipped"]


def test_a_rewrite_that_drops_a_placeholder_is_skipped(server):
    rewrites = [" and ".join(other for other in TEMPLATES if other != dropped) for dropped in TEMPLATES]
    assert not tried(server, " and ".join(TEMPLATES), rewrites)


def test_so_is_one_that_adds_a_placeholder(server):
    assert not tried(server, "Route {ticket}.", [f"Route {{ticket}} for {added} now." for added in TEMPLATES])


def test_so_is_one_that_changes_what_is_filled_by_position_or_leaves_a_block_open(server):
    old = "Route %s in %d steps. {% if a %}A{% endif %} {% if b %}B{% endif %}"
    rewrites = [old + " %s", old.replace("%s in %d", "%d in %s"), old.removesuffix("{% endif %}")]
    assert not tried(server, old, rewrites)


def test_json_prices_and_percentages_may_come(server):
    rewrites = [f"Route the ticket. {added}" for added in PLAIN]
    assert tried(server, "Route the ticket.", rewrites) == rewrites


def test_they_may_go_and_a_placeholder_may_move_or_be_repeated(server):
    rewrites = ["Route {{ ticket }}.", "{{ ticket }}: route {{ ticket }}."]
    assert tried(server, "Route {{ ticket }}. " + " ".join(PLAIN[:-1]), rewrites) == rewrites


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (FRENCH, ENGLISH),
        (ENGLISH, FRENCH),
        ("Classez le ticket.", "Classify the ticket."),
        ("Classez le ticket.", f"Classez le ticket. {ENGLISH} If the customer wants money back, choose refund."),
        ("Clasifica el mensaje del cliente en una categoría.", "Classifique a mensagem do cliente em uma categoria."),
        ("请对工单进行分类。", ENGLISH),
        ("Определи тему обращения клиента.", "Opredeli temu obrashcheniya klienta."),
    ],
)
def test_a_rewrite_in_another_language_is_asked_for_once_more_and_then_skipped(server, old, new):
    [trial] = trials_of(server, old, [new])
    assert trial["outcome"] == "skipped" and "language" in trial["error"] and trial["calls"] == 3
    assert all("language" in server.of_role(role)[0].system for role in ("critic", "applier"))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (FRENCH, f"{FRENCH}\n{LABELS}"),
        ("Classez le ticket.", "Classez le ticket parmi: " + LABELS.replace("\n- ", ", ")[2:] + "."),
        ("Classez le ticket.", "Lisez attentivement la demande, puis indiquez son sujet en un seul mot."),
        ("Translate to French.", f'Translate to French. For example, write "{FRENCH} {FRENCH}"'),
        ("Translate to French.", f"Translate to French.\n{ENGLISH}\n{FRENCH}"),
        ("Summarize", ENGLISH),
        ("请对工单进行分类。", f"请阅读客户的问题并选择最合适的类别。\n{LABELS}"),
    ],
)
def test_an_honest_rewrite_is_tried(server, old, new):
    assert tried(server, old, [new])


def test_a_second_rewrite_in_the_right_language_is_tried(server):
    def handler(request):
        if request.role == "applier":
            return {"new_text": f"{FRENCH} Merci." if "another language" in request.input else ENGLISH, "summary": ""}
        return {"gradient": "Be polite.", "done": False} if request.role == "critic" else "billing"

    server.handler = handler
    path = project(server.url, 12, top={"instructions": {"inline": FRENCH}}, textual_phase={"max_trials": 1})
    evaltune.optimize(path, workers=0)
    assert {request.system for request in server.of_role("agent")} == {FRENCH, f"{FRENCH} Merci."}
