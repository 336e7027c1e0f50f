"""Made-up accounts at each provider, and an environment in which no SDK looks for a real one."""

import json
import os
from functools import cache
from typing import NamedTuple

from tests.support.providers.server import KEY

_REAL = ("AWS_", "GOOGLE_", "GEMINI_", "GCE_", "CLOUDSDK_", "OPENROUTER_", "ANTHROPIC_", "OPENAI_", "AZURE_", "OLLAMA_")


class Account(NamedTuple):
    # Which of the server's providers answers.
    served_by: str
    # The `model` block, but for its endpoint.
    block: dict
    # The variable that holds the key. With none, it is a cloud's own credentials.
    variable: str | None
    path: str = ""

    def model(self, server):
        return self.block | {"endpoint": server.endpoint(self.served_by) + self.path}

    def environment(self, server, folder):
        if self.variable:
            return {self.variable: KEY}
        if self.served_by == "bedrock":
            return {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": "made-up-secret-0123456789"}
        account = {"type": "service_account", "project_id": "made-up", "client_email": "test@made-up.invalid"}
        path = folder / "service-account.json"
        path.write_text(json.dumps(account | {"private_key": _private_key(), "token_uri": f"{server.url}/token"}))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(path), "GOOGLE_CLOUD_PROJECT": "made-up"}


def _account(provider, name, variable, served_by=None, path="", **more):
    return Account(served_by or provider, {"provider": provider, "name": name, **more}, variable, path)


DEPLOYMENTS = {"prod-chat": "gpt-5-mini"}
ACCOUNTS = {
    "anthropic": _account("anthropic", "claude-sonnet-5", "ANTHROPIC_API_KEY"),
    "openai-chat": _account("openai", "gpt-5-mini", "OPENAI_API_KEY"),
    "openai-responses": _account("openai", "gpt-5.6-terra", "OPENAI_API_KEY", api="responses"),
    "azure_openai": _account("azure_openai", "prod-chat", "AZURE_OPENAI_API_KEY"),
    "gemini": _account("gemini", "gemini-2.5-flash", "GEMINI_API_KEY"),
    "vertex": _account("vertex", "gemini-3-flash-preview", None),
    "vertex-claude": _account("vertex", "claude-sonnet-4-6", None),
    "bedrock": _account("bedrock", "global.anthropic.claude-haiku-4-5-20251001-v1:0", None),
    "openrouter": _account("openrouter", "anthropic/claude-haiku-4.5", "OPENROUTER_API_KEY"),
    "deepseek-as-openai": _account("openai", "deepseek-reasoner", "OPENAI_API_KEY", "deepseek"),
    "gemini-as-openai": _account("openai", "gemini-3-flash-preview", "OPENAI_API_KEY", "gemini", "/v1beta/openai"),
    "self-hosted": _account("openai", "deepseek-v3.2", "OPENAI_API_KEY", "compatible"),
}


def isolate(monkeypatch, folder):
    """Hides the machine's credentials and proxies, and keeps the cloud SDKs from asking a metadata address."""
    for name in list(os.environ):
        if name.startswith(_REAL) or name.upper().endswith("_PROXY"):
            monkeypatch.delenv(name)
    nowhere = str(folder / "no-credentials")
    settings = dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "CLOUDSDK_CONFIG"), nowhere)
    settings |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_REGION": "us-east-1"}
    settings |= {"NO_GCE_CHECK": "true", "GOOGLE_CLOUD_LOCATION": "global", "NO_PROXY": "*"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    # Google's library reads NO_GCE_CHECK once, and another test may have imported it.
    monkeypatch.setattr("google.auth.compute_engine._metadata._NO_GCE_CHECK", True)


@cache
def _private_key():
    from cryptography.hazmat.primitives import serialization as form
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(form.Encoding.PEM, form.PrivateFormat.PKCS8, form.NoEncryption()).decode()
