"""The local servers, with real models. The first run downloads about 360 MB."""

import json
import os
import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import openai
import psutil
import pytest

from evaltune.errors import EvaltuneError, InputError
from evaltune.models import local

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@pytest.fixture(scope="module", autouse=True)
def needs_the_extra():
    try:
        local.check_installed()
    except InputError as error:
        if os.environ.get("CI") == "true":
            raise
        pytest.skip(str(error))


@pytest.fixture
def few_certificates():
    """These tests reach the model hub, so they keep all of them."""


@pytest.fixture(scope="module")
def chat():
    with local.serve(MODEL, notify=print) as server:
        yield server


@pytest.fixture(scope="module")
def embeddings():
    with local.serve_embeddings(local.DEFAULT_EMBEDDING_MODEL, notify=print) as server:
        yield server


@pytest.fixture
def gguf_file(chat):
    from evaltune.models.local.weights import find_weights

    return find_weights(MODEL, print, embeddings=False)


@pytest.fixture
def gguf_repo(gguf_file, tmp_path, monkeypatch):
    """A stand-in for a hub repo with the given files, and the list of those that get downloaded."""

    def publish(*files):
        downloads = []
        listing = SimpleNamespace(siblings=[SimpleNamespace(rfilename=file) for file in files])
        monkeypatch.setattr("huggingface_hub.cached_assets_path", lambda *_, **__: tmp_path)
        monkeypatch.setattr("huggingface_hub.model_info", lambda repo: listing)
        monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda _, f: downloads.append(f) or gguf_file)
        return downloads

    return publish


def client(server, api_key=None):
    return openai.OpenAI(base_url=server.base_url, api_key=api_key or server.api_key, max_retries=0)


def complete(server, text, system="Answer briefly.", **settings):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
    settings = {"temperature": 0, "max_tokens": 24, **settings}
    return client(server).chat.completions.create(model=MODEL, messages=messages, **settings)


def ask(server, text, **settings):
    return complete(server, text, **settings).choices[0].message.content


def embed(server, texts):
    return np.array([row.embedding for row in client(server).embeddings.create(model="any", input=texts).data])


def start(name):
    with local.serve(name, notify=print):
        pass


def test_the_converted_model_answers_sensibly(chat):
    assert "Paris" in ask(chat, "What is the capital of France?")


def test_a_json_schema_is_honoured(chat):
    schema = {
        "type": "object",
        "properties": {"done": {"type": "boolean"}},
        "required": ["done"],
        "additionalProperties": False,
    }
    response_format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
    assert json.loads(ask(chat, "Hello", response_format=response_format)) in ({"done": True}, {"done": False})


@pytest.mark.parametrize("labels", [["red", "green"], ['say "hi"'], ["a\\b | [c]*"], ["größe 日本"]])
def test_a_label_grammar_gives_a_bare_label(chat, labels):
    assert ask(chat, "Tell me a story.", extra_body={"grammar": local.label_grammar(labels)}) in labels


def test_a_seed_repeats_a_sample(chat):
    def sample(seed):
        return ask(chat, "Invent a story.", temperature=1.5, seed=seed, max_tokens=10)

    sample(0)  # From here on the prompt is cached, so every sample sees the same arithmetic.
    assert sample(1) == sample(1) != sample(2)


def test_prompts_that_take_turns_both_stay_cached(chat):
    short = "You sort tickets into queues, and you take great care over every one of them. " * 3
    long = short + "A jammed printer goes to the printer queue. " * 15
    for system in (long, short):
        complete(chat, "First", system=system, max_tokens=1)
    usage = complete(chat, "Second", system=long, max_tokens=1).usage
    assert usage.prompt_tokens - usage.prompt_tokens_details.cached_tokens < 15


def test_a_prompt_past_the_context_is_refused(chat):
    assert chat.context_tokens >= 4096
    with pytest.raises(openai.BadRequestError, match="context"):
        ask(chat, "word " * chat.context_tokens)


def test_a_wrong_key_is_refused(chat, embeddings):
    with pytest.raises(openai.AuthenticationError):
        client(chat, "wrong").chat.completions.create(model=MODEL, messages=[{"role": "user", "content": "Hi"}])
    with pytest.raises(openai.AuthenticationError):
        client(embeddings, "wrong").embeddings.create(model="any", input="Hi")


def test_servers_listen_on_loopback_and_show_no_key(chat, embeddings):
    children = [child for child in psutil.Process().children() if "child.py" in "".join(child.cmdline())]
    assert len(children) == 2
    for child in children:
        assert {link.laddr.ip for link in child.net_connections()} == {"127.0.0.1"}
        shown = f"{child.cmdline()} {child.environ()} {chat} {embeddings}"
        assert chat.api_key not in shown and embeddings.api_key not in shown


def test_a_gguf_path_is_served_silently_and_stopped(gguf_file, capfd):
    with local.serve(str(gguf_file), notify=lambda line: None) as server:
        assert "Paris" in ask(server, "What is the capital of France?")
    assert capfd.readouterr() == ("", "")
    with pytest.raises(openai.APIConnectionError):
        ask(server, "Still there?")


def test_a_cached_model_starts_offline_outlasts_ctrl_c_and_dies_with_its_parent(chat):
    program = f"""
import json, signal, sys
from evaltune.models.local import serve
signal.signal(signal.SIGINT, lambda *_: print("interrupted", flush=True))
with serve({MODEL!r}, notify=lambda line: None) as server:
    print(json.dumps(vars(server)), flush=True)
    sys.stdin.read()
"""
    with subprocess.Popen(
        [sys.executable, "-c", program],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env={**os.environ, "HF_HUB_OFFLINE": "1"},
        start_new_session=True,
    ) as parent:
        server = local.LocalServer(**json.loads(parent.stdout.readline()))
        (child,) = psutil.Process(parent.pid).children()
        os.killpg(parent.pid, signal.SIGINT)
        assert parent.stdout.readline() == b"interrupted\n"
        assert ask(server, "Hello", max_tokens=2)
        parent.kill()
    # In a container whose first process reaps no orphans, the dead child stays a zombie.
    _, unreaped = psutil.wait_procs([child], timeout=10)
    assert all(process.status() == psutil.STATUS_ZOMBIE for process in unreaped)


@pytest.mark.parametrize(("name", "chosen"), [("owner/repo", "m-Q8_0.gguf"), ("owner/repo:m-f16.gguf", "m-f16.gguf")])
def test_one_file_of_a_gguf_repo_is_downloaded_once(gguf_repo, name, chosen):
    downloads = gguf_repo("README.md", "m-Q4_K_M.gguf", "m-Q8_0.gguf", "m-f16.gguf", "mmproj-Q8_0.gguf")
    start(name)
    start(name)
    assert downloads == [chosen]


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("owner/repo", "Name one as owner/repo:FILE"),
        ("owner/repo:small.guf", "Did you mean 'small.gguf'"),
        ("llama3:8b", "Name a Hugging Face repo"),
        ("", "Name a Hugging Face repo"),
        ("missing/model.gguf", "does not exist"),
    ],
)
def test_a_bad_name_names_the_fix(gguf_repo, name, fix):
    downloads = gguf_repo("small.gguf", "large.gguf")
    with pytest.raises(InputError, match=fix):
        start(name)
    assert downloads == []


def test_a_model_of_the_wrong_kind_is_refused():
    with pytest.raises(InputError, match="its architecture is bert, not llama or smollm3"):
        start(local.DEFAULT_EMBEDDING_MODEL)


def test_a_damaged_file_is_refused(gguf_file, tmp_path):
    path = tmp_path / "model.gguf"
    with gguf_file.open("rb") as whole:
        cut_short = whole.read(5_000_000)
    for content in (b"<html>", cut_short):
        path.write_bytes(content)
        with pytest.raises(InputError, match="again, or name another model"):
            start(str(path))


def test_an_unreachable_hub_is_no_fault_of_the_name(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(EvaltuneError, match="needs the network") as caught:
        start("owner/not-cached")
    assert not isinstance(caught.value, InputError)


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "xllamacpp", None)
    with pytest.raises(InputError, match="uv sync --extra local"):
        start(MODEL)


def test_embeddings_match_the_reference(embeddings):
    vectors = embed(embeddings, ["The printer is jammed.", "Café Zürich's wifi (5 GHz) is unreachable!"])
    # From the model's ONNX export, mean-pooled and normalised.
    reference = [[-0.0767, 0.0486, -0.0444, 0.0176], [0.0431, 0.0231, 0.0605, 0.004]]
    assert vectors[:, :4] == pytest.approx(np.array(reference), abs=1e-3)
    assert np.linalg.norm(vectors, axis=1) == pytest.approx(1, abs=1e-4)


def test_a_long_text_is_embedded_by_its_beginning(embeddings):
    beginning = "cats " * embeddings.context_tokens
    cut, longer, empty = embed(embeddings, [beginning, beginning + "taxes " * 5000, ""])
    assert cut @ longer == pytest.approx(1, abs=1e-4)
    assert cut @ empty < 0.9
