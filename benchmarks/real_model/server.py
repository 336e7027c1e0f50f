"""One model server for all runs, behind a front that stores each answer. A stored answer still counts as a call."""

import json
import sqlite3
import threading
import urllib.error
import urllib.request
from collections import defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from evaltune.models.local import label_grammar

MODEL = "HuggingFaceTB/SmolLM3-3B"
ANSWER_TOKENS = 24
SLOTS, CONTEXT_TOKENS = 6, 8192
_ADDRESS = "address.txt"
_NO_PROXY = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def serve(out):
    """As `provider: local` serves the model, but with a slot for each run, so that their tokens are batched."""
    import xllamacpp

    from evaltune.models.local.child import server_params
    from evaltune.models.local.weights import find_weights

    params = server_params(str(find_weights(MODEL, print, embeddings=False)), "none", embeddings=False)
    params.n_parallel, params.n_ctx, params.kv_unified, params.cache_idle_slots = SLOTS, 2 * CONTEXT_TOKENS, True, False
    params.slot_prompt_similarity, params.timeout_read, params.timeout_write = 0.6, 7200, 7200
    model = xllamacpp.Server(params)
    out.mkdir(parents=True, exist_ok=True)
    with ThreadingHTTPServer(("127.0.0.1", 0), _Front) as front:
        front.answers = _Answers(out / "answers.sqlite", model.listening_address)
        (out / _ADDRESS).write_text(f"http://127.0.0.1:{front.server_port}")
        front.serve_forever()


class Client:
    def __init__(self, out, task, run):
        self.base_url = f"{(out / _ADDRESS).read_text()}/{run}/{task.seed}/v1"
        self._grammar = label_grammar(task.labels)

    def answer(self, instructions, text):
        """The request that evaltune's built-in agent sends."""
        messages = [{"role": "system", "content": instructions}, {"role": "user", "content": text}]
        return self.chat(messages, temperature=0, max_tokens=ANSWER_TOKENS, grammar=self._grammar).strip()

    def chat(self, messages, **settings):
        reply = _post(f"{self.base_url}/chat/completions", {"messages": messages, **settings})
        return json.loads(reply)["choices"][0]["message"]["content"]


class _Answers:
    def __init__(self, path, upstream):
        self._upstream, self._lock, self._turns = upstream, threading.Lock(), defaultdict(threading.Lock)
        self._store = sqlite3.connect(path, check_same_thread=False, isolation_level=None)
        self._store.execute("CREATE TABLE IF NOT EXISTS answers (request TEXT PRIMARY KEY, reply BLOB)")

    def get(self, body, run, seed):
        request = {key: value for key, value in body.items() if key not in ("model", "stream", "max_completion_tokens")}
        request["max_tokens"] = body.get("max_completion_tokens") or body["max_tokens"]
        request["temperature"] = float(body["temperature"])
        request |= {"seed": seed} if request["temperature"] else {}
        key = json.dumps(request, sort_keys=True)
        # A run's calls take turns, so that its prompt is read into one slot only.
        with self._turns[run, seed]:
            if stored := self._query("SELECT reply FROM answers WHERE request = ?", key):
                return stored[0]
            reply = _post(f"{self._upstream}/v1/chat/completions", request)
            self._query("INSERT OR IGNORE INTO answers VALUES (?, ?)", key, reply)
            return self._query("SELECT reply FROM answers WHERE request = ?", key)[0]

    def _query(self, statement, *values):
        with self._lock:
            return self._store.execute(statement, values).fetchone()


class _Front(BaseHTTPRequestHandler):
    def do_POST(self):
        _, run, seed, *_ = self.path.split("/")
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            status, reply = 200, self.server.answers.get(body, run, int(seed))
        except urllib.error.HTTPError as refusal:
            status, reply = refusal.code, refusal.read()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)

    def log_message(self, *_):
        pass


def _post(url, body):
    headers = {"Authorization": "Bearer none", "Content-Type": "application/json"}
    with _NO_PROXY.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as reply:
        return reply.read()
