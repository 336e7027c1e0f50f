"""The server process. It reads its settings as a line of stdin and reports its address as a line of stdout.

It runs as a script, so that starting it imports nothing of the product.
"""

import asyncio
import json
import os
import sys
import threading
import urllib.request
from typing import Any

import xllamacpp

HOST = "127.0.0.1"
MAX_THREADS = 8
CHAT_CONTEXT_TOKENS = 8192
EMBEDDING_CONTEXT_TOKENS = 2048
PREFIX_CACHE_MIB = 1024


def main() -> None:
    settings = json.loads(sys.stdin.readline())
    threading.Thread(target=exit_with_parent, daemon=True).start()
    # llama.cpp prints to stdout too, which would garble the report and in time fill the pipe.
    report = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    server = xllamacpp.Server(server_params(**settings))
    address, headers = server.listening_address, {"Authorization": f"Bearer {settings['api_key']}"}
    no_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with no_proxy.open(urllib.request.Request(f"{address}/props", headers=headers)) as reply:
        props = json.load(reply)
    context_tokens = props["default_generation_settings"]["n_ctx"]

    loop = asyncio.new_event_loop()
    if settings["embeddings"]:
        address = loop.run_until_complete(start_truncating_front(address, context_tokens))
    ready = {"base_url": f"{address}/v1", "slots": props["total_slots"], "context_tokens": context_tokens}
    print(json.dumps(ready), file=report, flush=True)
    loop.run_forever()


def exit_with_parent() -> None:
    """The system closes the parent's end of stdin however the parent ends, SIGKILL included."""
    os.read(0, 1)
    os._exit(0)


def server_params(weights: str, api_key: str, embeddings: bool) -> Any:
    params = xllamacpp.CommonParams()
    params.model.path = weights
    params.hostnames = [HOST]
    params.port = 0
    params.api_keys = [api_key]
    params.ui = False
    params.endpoint_slots = False
    params.verbosity = 1
    if sys.platform == "linux":
        # llama.cpp would count the machine's cores, even those that this process may not use.
        threads = min(len(os.sched_getaffinity(0)), MAX_THREADS)
        params.cpuparams.n_threads = params.cpuparams_batch.n_threads = threads
    # Slots do not share a prefix: each reads it again, which on a CPU costs more than batching saves.
    params.n_parallel = 1
    if embeddings:
        params.embedding = True
        # An encoder must see a whole text in one batch.
        params.n_ctx = params.n_batch = params.n_ubatch = EMBEDDING_CONTEXT_TOKENS
        params.cache_ram_mib = 0
    else:
        params.n_ctx = CHAT_CONTEXT_TOKENS
        params.cache_ram_mib = PREFIX_CACHE_MIB
        # On a CPU, thinking takes minutes for each answer.
        params.default_template_kwargs = {"enable_thinking": "false"}
        # Stored prefixes are searched only for a prompt that shares less than this with the last one.
        # At the default of 0.1, a shared system prompt is enough to have the demos read again.
        params.slot_prompt_similarity = 0.9
    return params


async def start_truncating_front(upstream: str, context_tokens: int) -> str:
    """Serve /v1/embeddings, cutting texts to the model's window: llama.cpp refuses longer ones."""
    from aiohttp import ClientSession, ClientTimeout, web

    session = ClientSession(upstream, timeout=ClientTimeout())

    async def embed(request: web.Request) -> web.Response:
        # The caller's key is passed on, so llama.cpp alone decides who gets in.
        headers = {"Authorization": request.headers.get("Authorization", "")}

        async def post(path: str, body: object) -> bytes:
            async with session.post(path, json=body, headers=headers) as reply:
                if reply.ok:
                    return await reply.read()
                refusal = {400: web.HTTPBadRequest, 401: web.HTTPUnauthorized}.get(
                    reply.status, web.HTTPInternalServerError
                )
                raise refusal(text=await reply.text(), content_type="application/json")

        async def tokens_that_fit(text: str) -> list[int]:
            asked = {"content": text, "add_special": True, "parse_special": False}
            tokens: list[int] = json.loads(await post("/tokenize", asked))["tokens"]
            # The last token closes the text, and the model expects it.
            return tokens[:-1][: context_tokens - 2] + tokens[-1:]

        body = await request.json()
        texts = body.get("input", [])
        body["input"] = [await tokens_that_fit(text) for text in ([texts] if isinstance(texts, str) else texts)]
        return web.Response(body=await post("/v1/embeddings", body), content_type="application/json")

    app = web.Application(client_max_size=64 * 2**20)
    app.router.add_post("/v1/embeddings", embed)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, HOST, 0).start()
    return f"http://{HOST}:{runner.addresses[0][1]}"


if __name__ == "__main__":
    main()
