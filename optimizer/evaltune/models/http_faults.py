"""Whose fault an HTTP failure is."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from types import ModuleType

from evaltune.models.calls import SLOTS, CallError, Fault, Usage

# A spend limit comes as 400 or 429, and no wait will lift it.
_SPEND_LIMIT = re.compile(
    r"spend(ing)?[ _](limit|cap)|insufficient_quota|billing_(error|hard_limit|not_active)|budget_exceeded"
    r"|credit balance( is too low)?|(specified (workspace )?API )?usage limit|exceeded your current quota"
    r"|credits are depleted|insufficient (credits|balance)",
    re.IGNORECASE,
)
# These 400s are about the account. Scoring them would blame the candidate.
_ACCOUNT = re.compile(
    r'"error_code":\s*"(organization_|parent_organization|cmek_|inference_geo|workspace_|claude_code_)'
    r'|anthropic-workspace-id|"(FAILED_PRECONDITION|BILLING_DISABLED|SERVICE_DISABLED)"'
)
# Google and AWS answer a wrong key or name with a 400.
_WRONG_KEY = re.compile(r'"API_KEY_(INVALID|EXPIRED)"|API key (not valid|expired)\.')
_WRONG_NAME = re.compile(r"model identifier is invalid|is not a valid model ID|with on-demand throughput isn")
_DAILY_LIMIT = re.compile(r"per[ -]?day|limit: 0\b", re.IGNORECASE)
# Gemini words a passing limit like a used-up quota. What tells them apart is that it names a wait.
_WAIT = re.compile(r'"retryDelay":\s*"(\d+(?:\.\d+)?)s"|retry in (\d+(?:\.\d+)?)s')
_CREDENTIALS = re.compile(r"Credential|RefreshError|Token(Retrieval|Load)|SSO")
_CONNECT_ERRORS = {"ConnectError", "ConnectTimeout", "ClientConnectorError", "ConnectionTimeoutError"}
_CONNECT_ERRORS |= {"EndpointConnectionError", "ConnectTimeoutError", "ProxyConnectionError"}


def status_error(
    status: int, body: str, headers: Mapping[str, str], *, metered: bool = True, sent: str = ""
) -> CallError:
    """`metered` is for model providers. `sent` is the request, whose words prove nothing when quoted back."""
    message = f"HTTP {status}: {body}"
    if status == 402 or (metered and status in (400, 403, 429) and _is_spend_limit(status, body, sent)):
        return CallError(Fault.FATAL, f"a spend limit was reached. Raise it with the provider. {message}")
    if metered and (special := _provider_error(status, body, sent)):
        return CallError(special[0], f"{special[1]}{message}")
    if metered and status == 500 and "Context size has been exceeded" in body:
        # The slots of llama.cpp share one context. A call that does not fit by itself gets a 400.
        advice = "the calls in flight did not fit the server together. Raise `--ctx-size`, or lower `in_flight`."
        return CallError(Fault.UNAVAILABLE, f"{advice} {message}", value={SLOTS: 1, "usage": list(Usage())})
    if status in (401, 403):
        return CallError(Fault.FATAL, f"the key was refused. Check `api_key`. {message}")
    if status in (404, 405) or status < 400:
        return CallError(Fault.FATAL, f"nothing answers there. Check `name` and `endpoint`. {message}")
    if status in (429, 529):
        named = _WAIT.search(body)
        return CallError(Fault.THROTTLED, message, float(named[1] or named[2]) if named else _retry_after(headers))
    if status in (409, 502, 503):
        return CallError(Fault.UNAVAILABLE, message, _retry_after(headers))
    if status in (408, 499, 504):
        return CallError(Fault.TIMEOUT, message)
    return CallError(Fault.SERVER_ERROR if status >= 500 or status == 424 else Fault.REJECTED, message)


def network_error(error: BaseException) -> CallError:
    """A connection that never opened was not billed. One that broke may have been."""
    chain = list(_causes(error))
    names = {base.__name__ for cause in chain for base in type(cause).__mro__}
    message = f"{type(chain[-1]).__name__}: {chain[-1]}"
    if "ConnectionRefusedError" in names or "ClientConnectorError" in names:
        return CallError(Fault.UNAVAILABLE, message)
    # The SDKs' aiohttp transport reports a connection that broke as one that did not open.
    broke = names & {"ServerDisconnectedError", "ClientPayloadError", "ConnectionResetError", "ClientOSError"}
    if not broke and names.intersection(_CONNECT_ERRORS):
        return CallError(Fault.UNAVAILABLE, message)
    timed_out = not broke and any("Timeout" in name for name in names)
    return CallError(Fault.TIMEOUT if timed_out else Fault.CUT, message)


def credentials_error(error: BaseException) -> CallError | None:
    """For a failure to get a cloud's token, before the request itself."""
    names = " ".join(type(cause).__name__ for cause in _causes(error))
    if re.search("Transport|Connect|Timeout", names):
        return CallError(Fault.UNAVAILABLE, f"no access token could be fetched: {error}")
    return CallError(Fault.FATAL, f"the credentials were refused. {error}") if _CREDENTIALS.search(names) else None


@contextmanager
def sdk_faults(sdk: ModuleType, sent: str = "") -> Iterator[None]:
    """For a request that is made straight on Anthropic's or OpenAI's SDK."""
    try:
        yield
    except sdk.APIStatusError as error:
        raise status_error(error.status_code, error.response.text, error.response.headers, sent=sent) from None
    except sdk.APIConnectionError as error:
        raise network_error(error) from None


def _provider_error(status: int, body: str, sent: str) -> tuple[Fault, str] | None:
    """Where a model provider means something else than its status says."""

    def says(pattern: re.Pattern[str]) -> bool:
        return status == 400 and any(match[0] not in sent for match in pattern.finditer(body))

    if says(_ACCOUNT):
        fix = "Add anthropic-workspace-id under `headers`. " * ("anthropic-workspace-id" in body)
        return Fault.FATAL, f"the provider refuses this account's requests. {fix}"
    if says(_WRONG_KEY):
        return Fault.FATAL, "the key was refused. Check `api_key`. "
    if says(_WRONG_NAME):
        return Fault.FATAL, "the provider has no such model. Check `name`. "
    if status == 429 and _DAILY_LIMIT.search(body) and "rate_limit_exceeded" not in body:
        return Fault.FATAL, "a daily limit was reached. Raise it with the provider, or run again tomorrow. "
    # No wait helps a request that is above a whole minute's tokens, or an input that OpenRouter's moderation flags.
    if (status == 429 and "Request too large" in body) or (status == 403 and "flagged_input" in body):
        return Fault.REJECTED, ""
    return None


def _is_spend_limit(status: int, body: str, sent: str) -> bool:
    # A passing rate limit can point to the page of usage limits too.
    if status == 429 and ("rate_limit_exceeded" in body or "PerMinute" in body or _WAIT.search(body)):
        return False
    quotable = sent.lower() if status == 400 else ""
    return any(match[0].lower() not in quotable for match in _SPEND_LIMIT.finditer(body))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _retry_after(headers: Mapping[str, str]) -> float | None:
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
