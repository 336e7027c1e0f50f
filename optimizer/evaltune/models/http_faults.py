"""Whose fault an HTTP failure is."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

from evaltune.models.calls import CallError, Fault

# A spend limit comes as 400 or 429, and no wait will lift it.
_SPEND_LIMIT = re.compile(
    r"spend(ing)?[ _](limit|cap)|insufficient_quota|billing_(error|hard_limit|not_active)|budget_exceeded"
    r"|credit balance( is too low)?|(specified (workspace )?API )?usage limit|exceeded your current quota",
    re.IGNORECASE,
)
# These 400s are about the account. Scoring them would blame the candidate.
_ACCOUNT = re.compile(
    r'"error_code":\s*"(organization_|parent_organization|cmek_|inference_geo|workspace_|claude_code_)'
)
_CONNECT_ERRORS = ("ConnectError", "ConnectTimeout", "ClientConnectorError", "ConnectionTimeoutError")


def status_error(
    status: int, body: str, headers: Mapping[str, str], *, metered: bool = True, sent: str = ""
) -> CallError:
    """`metered` is for model providers. `sent` is the request, whose words prove nothing when quoted back."""
    message = f"HTTP {status}: {body}"
    if status == 402 or (metered and status in (400, 403, 429) and _is_spend_limit(status, body, sent)):
        return CallError(Fault.FATAL, f"a spend limit was reached. Raise it with the provider. {message}")
    if metered and status == 400 and _ACCOUNT.search(body):
        return CallError(Fault.FATAL, f"the provider refuses this account's requests. {message}")
    if status in (401, 403):
        return CallError(Fault.FATAL, f"the key was refused. Check `api_key`. {message}")
    if status in (404, 405) or status < 400:
        return CallError(Fault.FATAL, f"nothing answers there. Check `name` and `endpoint`. {message}")
    if status in (429, 529):
        return CallError(Fault.THROTTLED, message, _retry_after(headers))
    if status in (409, 502, 503):
        return CallError(Fault.UNAVAILABLE, message, _retry_after(headers))
    if status in (408, 499, 504):
        return CallError(Fault.TIMEOUT, message)
    return CallError(Fault.SERVER_ERROR if status >= 500 else Fault.REJECTED, message)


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


def _is_spend_limit(status: int, body: str, sent: str) -> bool:
    # A passing rate limit can point to the page of usage limits too.
    if status == 429 and "rate_limit_exceeded" in body:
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
