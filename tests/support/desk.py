"""A support desk with more to report on than the router: tags, a second metric, several axes, and harm."""

from tests.support import judges, router
from tests.support.server import Say

INSTRUCTIONS = """You route tickets for a support desk.
Answer with the name of one queue and nothing else.

Rule for billing. Rule for login.
If no rule fits, answer "other"."""

AXES = router.TEXT | {
    "numeric": [*router.HEAT["numeric"], {"path": "model.max_tokens", "type": "categorical", "range": [32, 64, 128]}]
}
METRICS = [
    {"type": "standard", "metric": "equality"},
    {"type": "standard", "metric": "macro_f1"},
    {"type": "standard", "metric": "regex", "name": "billing_or_other", "pattern": "^(billing|other)$"},
]


def desk(request):
    """The router, but a longer text makes it slip on other tickets, and its prefix is cached."""
    reply = router.router(request)
    if request.role != "agent":
        return reply
    if router.chance(request.input, len(request.system)) < 0.12:
        reply = router.TOPICS[int(router.chance(request.input, "slip") * 2)]
    return Say(reply, usage=(len(request.input) // 4, 0, len(request.system) // 4, 3))


def tickets(count):
    return [case | {"tags": ["email" if n % 5 else "chat"]} for n, case in enumerate(router.tickets(count))]


def agent(url, top=None, **search):
    settings = {"axes": AXES, "loss": {"equality": 0.7, "macro_f1": 0.3}, "max_cycles": 2} | search
    top = {"instructions": {"inline": INSTRUCTIONS}} | (top or {})
    return router.agent(url, metrics=METRICS, top=top, **settings)


def judged_agent(url, top=None, **search):
    """With a judge in the loss. Serve it with `judged_desk`."""
    found = agent(url, top, loss={"equality": 1, "helpful": 1}, **search)
    found["evaluations"]["metrics"] = [*METRICS, judges.GEVAL]
    found["evaluations"]["model"] = found["model"] | {"name": judges.JUDGE, "max_tokens": 300}
    return found


def judged_desk():
    def quality(shown):
        return 9.0 * (shown["answer"] == router.topic_of(shown["input"]))

    return judges.serving(judges.Judge(noise=0.2, quality=quality), desk)
