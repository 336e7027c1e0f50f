"""A text is written into a program's own source. The program, run by itself, must then give exactly that text."""

import contextlib
import json
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from evaltune.spec.agent_file import AgentFile
from evaltune.spec.step_templates import filled
from evaltune.workflows.source.files import Sources
from evaltune.workflows.source.places import NotWritableError
from evaltune.workflows.source.settings import Setting, write_setting
from evaltune.workflows.source.texts import StepTexts

PLAIN, FILLED = "Sort the ticket.\nBe brief.", "Sort the {{topic}} ticket.\nBe brief."
HOSTILE = (
    "Say \"yes\", 'no', \"\"\" or '''. {x} {0} {} {{ y }} {% if z %} {# c #} 100% %s %(a)s"
    " $5 $x ${process.exit(3)} `tick`"
    " C:\\new\\x41\\N{DASH} \\\n\ttab é 日本 😀 \u2028 \x00 \x1b */ </script> # end\\"
)
TOPIC = "late {a} 5%"
SEND = "\ndef answer(topic): return client.create(system={})\n"
PYTHON = {
    "one line": (PLAIN, "P = 'Sort the ticket.\\nBe brief.'", "P"),
    "raw": (PLAIN, 'P = r"""Sort the ticket.\nBe brief."""', "P"),
    "adjacent": (PLAIN, 'P = (  # é\n    "Sort the "\n    "ticket.\\n"\n    "Be brief."\n)', "P"),
    "backslashes": (PLAIN, 'é = 1; P = "Sort the " \\\n    "ticket.\\nBe brief."', "P"),
    "stripped": (PLAIN, 'P = """\nSort the ticket.\nBe brief.\n""".strip()', "P"),
    "dedented": (PLAIN, 'P = dedent("""\\\n    Sort the ticket.\n    Be brief.""")', "P"),
    "docstring": (PLAIN, 'def f():\n    """Sort the ticket.\n    Be brief.\n    """', "inspect.getdoc(f)"),
    "format with no field": (PLAIN, 'P = "Sort the ticket.\\nBe brief."', "P.format(topic=topic)"),
    "helper": (PLAIN, f'P = {PLAIN!r}\nQ = "{{}}".format(1)\ndef f(a, b): client.create(b)', "f(0, P) or P"),
    "f-string": (FILLED, "", """f"Sort the {dict(t=topic)['t']!s:>3} ticket.\\nBe brief." """),
    "dedented f-string": (FILLED, "", 'dedent(f"""\n    Sort the {topic} ticket.\n    Be brief.\n    """).strip()'),
    "sum": (FILLED, "", '"Sort the " + (topic or "x") + " ticket.\\n" + "Be brief."'),
    "joined": (FILLED, "", '"\\n".join([\n    f"Sort the {topic} ticket.",\n    "Be brief.",\n])'),
    "attribute": (PLAIN, f"class Agent:\n    text = {PLAIN!r}", "Agent.__getattribute__(Agent(), 'text')"),
    "dict": (PLAIN, f"P = {{'a': '{{}}', 'b': {PLAIN!r}}}\nA = P['a'].format(1)", "P['b']"),
    "reply changed": (PLAIN, f"P = {PLAIN!r}\nf = lambda: ask(P).lower().split()", "P"),
    "looked up": (PLAIN, f"P = {PLAIN!r}", "globals()['P']"),
    "format": (FILLED, 'P = "Sort the {topic} ticket.\\nBe brief."', "P.format(topic=topic)"),
    "percent": (FILLED, 'P = "Sort the %(t)s ticket.\\nBe brief."', 'P % {"t": topic}'),
    "dollar": (FILLED, 'P = string.Template("Sort the $t ticket.\\nBe brief.")', "P.substitute(t=topic)"),
    "jinja": (FILLED, 'import jinja2\nP = "Sort the {{ t }} ticket.\\nBe brief."',
              "jinja2.Template(P).render(t=topic)"),
}  # fmt: skip
FILES = {
    "text": (PLAIN, "p.md", PLAIN + "\n", 'Path("p.md").read_text().strip()'),
    "text beside a template": (PLAIN, "p.md", PLAIN, 'Path("p.md").read_text() + "{}".format("")'),
    "format": (FILLED, "p.txt", "Sort the {t} ticket.\r\nBe brief.", 'Path("p.txt").read_text().format(t=topic)'),
    "jinja": (FILLED, "p.j2", "Sort the {% if t %}{{ t }}{% endif %} ticket.\nBe brief.\n",
              '__import__("jinja2").Template(Path("p.j2").read_text()).render(t=topic)'),
    "text beside a chain": (PLAIN, "p.md", PLAIN, 'open("p.md").read() if client else PromptTemplate.from_template(a)'),
    "mark sent": ("\ufeff" + FILLED, "p.md", "\ufeffSort the {t} ticket.\r\nBe brief.",
                  'Path("p.md").read_text("utf-8").format(t=topic)'),
    "mark dropped": (PLAIN, "p.md", "\ufeff" + PLAIN, 'Path("p.md").read_text("utf-8-sig")'),
    "yaml": (PLAIN, "p.yaml", "# Ours.\np: |-\n  Sort the ticket.\n  Be brief.\nn: 1\n",
             'yaml.safe_load(Path("p.yaml").read_text())["p"]'),
    "toml": (PLAIN, "p.toml", '# "\n[a]\nd = 2020-01-02\np = """\nSort the ticket.\nBe brief."""  # It.\nn = 0.5\n',
             '__import__("tomllib").loads(Path("p.toml").read_text())["a"]["p"]'),
    "json": (FILLED, "p.json", '{"a": [1, {"p": "Sort the {t} ticket.\\nBe brief."}]}',
             'json.loads(Path("p.json").read_text())["a"][1]["p"].format(t=topic)'),
}  # fmt: skip
JAVASCRIPT = {
    "string": (PLAIN, "'Sort the ticket.\\nBe brief.'"),
    "escapes": (PLAIN, '/"`/.test("é") ? "" : "\\x53ort the \\u0074icket.\\nBe \\\nbrief."'),
    "template": (FILLED, "`Sort the ${[topic].map((t) => `${t}`)} ticket.\nBe brief.`"),
    "joined": (FILLED, '[\n  `Sort the ${topic} ticket.`,\n  "Be brief.",\n].join("\\n")'),
    "trimmed": (PLAIN, "`\nSort the ticket.\nBe brief.\n`.trim()"),
    "sum": (FILLED, '"Sort the " +\n  topic +\n  " ticket.\\n" +\n  "Be brief."'),
}
IMPORTS = "import inspect, json, string, yaml\nfrom pathlib import Path\nfrom textwrap import dedent\n"
needs_node = pytest.mark.skipif(not shutil.which("node"), reason="needs Node")
texts = st.lists(
    st.sampled_from([*"\"'`\\{}%$#\n\t é", '"""', "'''", "${", "{{", "}}", "{%", "\\n", "a", "\r"])
    | st.characters(codec="utf-8", max_codepoint=0x1FFFF),
    max_size=8,
).map("".join)  # fmt: skip


class Client:
    def create(self, system):
        return system


def put(files):
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())


def rewrite(old, new, **others):
    sources = Sources(AgentFile.of({"name": "a", "target": {"python": "app.py:answer"}}))
    edited = StepTexts(sources, {"own": [old]} | {name: [text] for name, text in others.items()}).write("own", old, new)
    edited.path.write_bytes(edited.content)


def python_sends():
    exec(compile(Path("app.py").read_bytes(), "app.py", "exec"), names := {"client": Client()})
    return names["answer"](TOPIC)


def python_project(form):
    if form in PYTHON:
        old, top, sent = PYTHON[form]
    else:
        (old, name, content, sent), top = FILES[form.removesuffix(" file")], ""
        put({name: content})
    put({"app.py": IMPORTS + top + SEND.format(sent)})
    return old


def node_sends(sources):
    script = f"console.log(JSON.stringify([{','.join(f'(() => {{{each}; return p}})()' for each in sources)}]))"
    done = subprocess.run(["node"], input=f"const topic = {json.dumps(TOPIC)};{script}".encode(), capture_output=True)
    assert not done.returncode, done.stderr
    return json.loads(done.stdout)


def around(old, first, second):
    return f"A{first}{'{{topic}}' * old.endswith(FILLED)}{second}z"


FORMS = [*PYTHON, *(f"{name} file" for name in FILES)]


@pytest.mark.parametrize("form", FORMS)
def test_python_sends_a_hostile_text_as_it_is(form):
    old = python_project(form)
    assert python_sends() == filled(old, {"topic": TOPIC})
    # A docstring's tabs become spaces.
    hostile = HOSTILE.replace("\t", "") if form == "docstring" else HOSTILE
    rewrite(old, new := around(old, hostile, hostile))
    assert python_sends() == filled(new, {"topic": TOPIC})


@pytest.mark.parametrize("form", FORMS)
@settings(max_examples=12)
@given(first=texts, second=texts, end=st.sampled_from(["", "", "\n", '"', " "]))
def test_any_text_is_sent_exactly_or_not_written(form, first, second, end):
    old = sent = python_project(form)
    with contextlib.suppress(NotWritableError):
        rewrite(old, new := around(old, first, second) + end)
        sent = new
    assert python_sends() == filled(sent, {"topic": TOPIC})


@needs_node
@pytest.mark.parametrize("name", ["app.mjs", "app.ts"])
def test_javascript_sends_any_text_as_it_is(name):
    written, wanted = [], []

    @settings(max_examples=8)
    @given(first=texts, second=texts)
    def write_each(first, second):
        for old, expression in JAVASCRIPT.values():
            for new in (around(old, first, second), around(old, HOSTILE + first, HOSTILE)):
                put({name: f"const p = {expression}".replace("\n", "\r\n")})
                rewrite(old, new)
                written.append(Path(name).read_bytes().decode())
                wanted.append(filled(new, {"topic": TOPIC}))

    write_each()
    assert node_sends(written) == wanted
    assert not any("\n" in source.replace("\r\n", "") for source in written)


@pytest.mark.parametrize(("head", "encoding"), [("# coding: latin-1", "latin-1"), ("\ufeff# é", "utf-8")])
def test_a_file_keeps_its_encoding_its_line_ends_and_its_layout(head, encoding):
    before = f'{head}\nP = dedent("""\n    Sort the ticket.\n    Be brief.\n""").strip()  # é\nsend(P)\n{IMPORTS}'
    put({"app.py": before.replace("\n", "\r\n").encode(encoding)})
    rewrite(PLAIN, "Trié: 日\n\nBe brief.")
    day = "日" if encoding == "utf-8" else "\\u65e5"
    after = before.replace("Sort the ticket.", f"Trié: {day}\n")
    assert Path("app.py").read_bytes() == after.replace("\n", "\r\n").encode(encoding)


@pytest.mark.parametrize(
    ("name", "before", "comment", "joiner"),
    [
        ("app.py", "send(\n    {}\n)", "#", ""),
        ("app.py", 'send("".join([\n    {},\n]))', "#", ","),
        ("app.ts", "send(\n    {}\n)", "//", " +"),
        ("app.ts", 'send([\n    {},\n].join(""))', "//", ","),
    ],
)
def test_comments_and_the_terms_that_do_not_change_stay_as_they_are(name, before, comment, joiner):
    def source(middle):
        return before.format(f"\"Sort it. \"{joiner}  {comment} Ours.\n    {middle}{joiner}\n    'Be brief.'")

    put({name: source(f'"Be "{joiner}  {comment} Why.\n    "kind. "').replace("\n", "\r\n")})
    rewrite("Sort it. Be kind. Be brief.", "Sort it. Think. Be brief.")
    assert Path(name).read_bytes().decode() == source(f'{comment} Why.\n    "Think. "').replace("\n", "\r\n")


def test_a_text_over_several_lines_of_code_gets_no_long_line():
    python_project("adjacent")
    rewrite(PLAIN, new := PLAIN + " Think first." * 30)
    assert python_sends() == new and max(map(len, Path("app.py").read_text().splitlines())) < 100


def test_a_value_of_several_lines_keeps_dedent_from_removing_the_margin():
    put({"app.py": IMPORTS + SEND.format('dedent(f"""\n    Sort into:\n    {chr(10).join(topic.split())}\n    """)')})
    rewrite("\n    Sort into:\n    {{teams}}\n", "Sort into:\n{{teams}}\n  Be brief.\n")
    assert python_sends() == filled("Sort into:\n{{teams}}\n  Be brief.\n", {"teams": "\n".join(TOPIC.split())})


@pytest.mark.parametrize(
    "files",
    [
        {"app.js": "send(`Sort it.`.replace(/\\s+/g, ' '))"},
        {"app.js": "const p = 'Sort it.'; send(p.trim().split('\\n')[0])"},
        {"p.txt": "Sort it.\n", "app.js": "send(readFileSync('p.txt', 'utf8').trim().replaceAll('\\n', ' '))"},
        {"p.txt": "Sort it.\n", "app.py": "send(' '.join((HERE / 'p.txt').read_text().split()))"},
        {"p.txt": "Sort it.\n", "app.py": "send(open('p.txt').readline().strip())"},
        {"p.yaml": "sort: Sort it.", "app.py": "send(config['sort'].lower())"},
    ],
)
def test_a_text_that_the_code_changes_on_the_way_is_not_written(files):
    put(files)
    with pytest.raises(NotWritableError, match="changes it on the way"):
        rewrite("Sort it.", "Sort\nit.")


def test_copies_in_what_is_not_the_projects_own_do_not_count():
    python_project("one line")
    copies = [".venv/a.py", "env/a.py", "node_modules/a/a.js", "dist/a.js", "src/gen/a.py", "old/a.py.bak"]
    put(
        dict.fromkeys(copies, f"P = {PLAIN!r}") | {"env/pyvenv.cfg": "", ".gitignore": "dist/", "src/.gitignore": "gen"}
    )
    put({"README.md": f"It is told:\n{PLAIN}", "b.yaml": json.dumps({"target": {}, "steps": {"a": {"match": PLAIN}}})})
    rewrite(PLAIN, "New.")
    assert python_sends() == "New."


LONG = "You work for the support desk of a shop."


@pytest.mark.parametrize(
    ("top", "sent", "old", "new", "reason"),
    [
        (f"P = Q = {PLAIN!r}\nR = {PLAIN!r}", "P", PLAIN, "New.", "more than one place: app.py:4, app.py:5"),
        (f"OLD = {PLAIN!r}", "from_database()", PLAIN, "New.", "does not use it"),
        ("P = 'Sort it.'", "' '.join(P.split())", "Sort it.", "Sort\nit.", "changes it on the way"),
        ("P = 'Sort it.'", "P.replace('\\n', ' ')", "Sort it.", "Sort\nit.", "changes it on the way"),
        ("P = 'Sort it.'", "re.sub(r'\\s+', ' ', P)", "Sort it.", "Sort\nit.", "changes it on the way"),
        ("", "''", PLAIN, "New.", "no string literal or file"),
        (f"P = {PLAIN!r}.strip()", "P", PLAIN, "New.\n", "may strip"),
        (f"P = {PLAIN!r}\nf = lambda t: t.format()", "f(P)", PLAIN, "Say {}.", "fill in"),
        ('P = "Sort <<t>> tickets."', 'P.replace("<<t>>", topic)', "Sort {{t}} tickets.", "{{t}} or {{t}}", "number"),
        ('P = "Sort %s for %s now."', "P % (topic, 1)", "Sort {{a}} for {{b}} now.", "For {{b}} sort {{a}}.", "order"),
        (f"P = {LONG!r}\nQ = f'{{P}} Be kind.'", "P", LONG, "New.", "also part of"),
        (f"P = {LONG!r}", "f'{P} Be kind.'", f"{LONG} Be kind.", "Work. Be nice.", "from pieces"),
    ],
)
def test_what_is_not_sure_is_not_written(top, sent, old, new, reason):
    put({"app.py": IMPORTS + top + SEND.format(sent)})
    with pytest.raises(NotWritableError, match=reason):
        rewrite(old, new)


@pytest.mark.parametrize("new", ["Work. Be kind.", f"{LONG} Be nice."])
def test_a_text_in_pieces_is_written_where_one_piece_changes(new):
    put({"app.py": f"P = {LONG!r}" + SEND.format("f'{P} Be kind.'")})
    rewrite(f"{LONG} Be kind.", new)
    assert python_sends() == new


def test_the_shorter_of_two_joined_texts_can_be_changed():
    put({"app.py": f"P = {LONG!r}\nQ = 'Be kind to all who write in.'" + SEND.format("' '.join((P, Q))")})
    rewrite(old := f"{LONG} Be kind to all who write in.", f"{old} Be brief.")
    assert python_sends() == f"{old} Be brief."


def test_a_preamble_is_not_changed_for_one_of_its_steps():
    put({"app.py": f"p = {LONG!r}" + SEND.format("p + extra")})
    with pytest.raises(NotWritableError, match="also part of the step other"):
        rewrite(f"{LONG} Be kind.", "Work. Be kind.", other=f"{LONG} Be quick.")


@pytest.mark.parametrize(
    ("line", "is_written"),
    [
        ("llm = ChatOpenAI(model='dear')", True),
        ("llm = init_chat_model('openai:dear')", True),
        ("MODEL = 'dear'\nllm = Client(model=MODEL)", True),
        ("OLD_MODEL = 'dear'", False),
        ("encoder = tiktoken.encoding_for_model('dear')", False),
        ("print(price('dear'))", False),
    ],
)
def test_a_models_name_is_changed_only_where_a_call_gets_it(line, is_written):
    put({"app.py": line})
    sources = Sources(AgentFile.of({"name": "a", "target": {"python": "app.py:answer"}}))
    with contextlib.nullcontext() if is_written else pytest.raises(NotWritableError, match="that a model call gets it"):
        edited, _ = write_setting(sources, "model", "own", {"own": Setting("dear", "cheap", ())})
        assert edited.text == line.replace("dear", "cheap")
