"""Amazon Bedrock's Converse API."""

import asyncio
from typing import Any

import anyio.to_thread
import boto3
from botocore import UNSIGNED
from botocore.config import Config
from botocore.exceptions import BotoCoreError
from pydantic_ai.models import Model
from pydantic_ai.models.bedrock import BedrockConverseModel
from pydantic_ai.providers.bedrock import BedrockProvider

from evaltune.errors import InputError
from evaltune.models.api import ModelApi
from evaltune.models.calls import CallError, Connection, Fault, WorkerContext
from evaltune.models.clients.client import NO_GUESSES, Client, Request, cache_settings
from evaltune.models.clients.connection import ChatConnection
from evaltune.models.clients.exchange import CURRENT
from evaltune.models.http_faults import network_error

# boto3 blocks, so each call in flight takes a thread and a connection.
_MOST_IN_FLIGHT = 1024
# Frees the thread of a call that has timed out. The call's own limit is the worker's.
_READ_SECONDS = 3600


async def connect(api: ModelApi, context: WorkerContext) -> Connection:
    threads = anyio.to_thread.current_default_thread_limiter()
    threads.total_tokens = max(threads.total_tokens, _MOST_IN_FLIGHT)
    try:
        return ChatConnection(BedrockClient(api, await asyncio.to_thread(_sdk_client, api, context)))
    except (BotoCoreError, ValueError) as error:
        raise InputError(f"The AWS settings for {api.name} cannot be used: {error}") from None


def _sdk_client(api: ModelApi, context: WorkerContext) -> Any:
    # boto3 reads only the process's own variables, and not `.env`.
    variable, key, headers = context.environment.get, api.sole_key(context), api.request_headers(context)
    session = boto3.Session(
        aws_access_key_id=variable("AWS_ACCESS_KEY_ID"),
        aws_secret_access_key=variable("AWS_SECRET_ACCESS_KEY"),
        aws_session_token=variable("AWS_SESSION_TOKEN"),
        region_name=variable("AWS_REGION") or variable("AWS_DEFAULT_REGION"),
        profile_name=variable("AWS_PROFILE") or None,
    )
    if not (session.region_name or (key and api.base_url)):
        raise InputError(f"No AWS region for {api.name}. Export AWS_REGION, or add it to .env.")
    if key:
        headers = {"Authorization": f"Bearer {key}", **headers}
    elif not session.get_credentials():
        raise InputError(
            f"No AWS credentials for {api.name}. Export AWS_PROFILE, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "or AWS_BEARER_TOKEN_BEDROCK, add them to .env, or set `api_key`."
        )
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 1},
        read_timeout=max(api.timeout, _READ_SECONDS),
        max_pool_connections=_MOST_IN_FLIGHT,
        signature_version=UNSIGNED if key else None,
        # The mode `auto` asks the machine's metadata address.
        defaults_mode="legacy",
    )
    sdk = session.client(
        "bedrock-runtime", session.region_name or "us-east-1", endpoint_url=api.base_url, config=config
    )

    def before_call(params: dict[str, Any], **_: Any) -> None:
        params["headers"] |= headers

    sdk.meta.events.register("before-call", before_call)
    sdk.meta.events.register_first("request-created", _begin)
    sdk.meta.events.register("before-parse", _finish)
    sdk.meta.events.register("response-received", _note_network_error)
    return sdk


def _begin(request: Any, **_: Any) -> None:
    if exchange := CURRENT.get():
        request.data = exchange.begin(request.data)


def _finish(response_dict: dict[str, Any], **_: Any) -> None:
    if exchange := CURRENT.get():
        exchange.finish(response_dict["status_code"], response_dict["headers"], response_dict["body"])


def _note_network_error(exception: Exception | None, **_: Any) -> None:
    if exception and (exchange := CURRENT.get()):
        exchange.error = network_error(exception)


class BedrockClient(Client):
    flavor = "bedrock"
    closes_objects = True

    def __init__(self, api: ModelApi, sdk: Any) -> None:
        super().__init__(api)
        # A model that sent signed thinking wants it back, also behind a profile's ARN.
        profile: Any = NO_GUESSES | {"bedrock_send_back_thinking_parts": True}
        self._sdk = sdk
        self._model = BedrockConverseModel(api.name, provider=BedrockProvider(bedrock_client=sdk), profile=profile)

    def model(self, request: Request) -> Model:
        return self._model

    def settings(self, request: Request) -> dict[str, Any]:
        settings = cache_settings(request, "bedrock")
        if "effort" not in request:
            return settings
        if not (self._model.profile.get("bedrock_thinking_variant") and self._model.profile.get("supports_thinking")):
            raise CallError(
                Fault.REJECTED,
                f"Bedrock has no common field for `effort`, and that of {self.api.name} is not known. "
                "Remove it, and write the model's own field under extra_body.additionalModelRequestFields.",
            )
        return settings | {"thinking": request["effort"] != "none" and request["effort"]}

    async def aclose(self) -> None:
        self._sdk.close()
