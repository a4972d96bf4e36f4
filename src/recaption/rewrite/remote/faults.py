"""What a failed request says: of itself, of its server, or of the user's settings."""

import email.utils
import json
import re
import time
from collections.abc import Iterable
from datetime import UTC
from urllib.parse import quote

from recaption.errors import InputError
from recaption.rewrite.remote_args import NO_KEY

_LONGEST_MESSAGE = 300
# In the words of OpenAI, vLLM, SGLang, llama.cpp and our own server.
_TOO_LONG = re.compile(
    r"context.(?:length|window)|exceed_context_size|(?:available|max) context size"
    r"|maximum (?:model|allowed) length|(?:prompt|input)[^.]{0,40} is too long",
    re.IGNORECASE,
)
_BLIND = re.compile(
    r"not a multimodal model|image input is not supported|at most \d+ image|image_url is only supported"
    r"|takes no image",
    re.IGNORECASE,
)

ERROR, DROPPED, TIMED_OUT = 1, 2, 3
"""The blame for each. The dearer a try, the fewer a request gets."""


class Refusal(Exception):
    """This request will get no answer, and the others may."""

    def __init__(self, message: str, too_long: bool = False) -> None:
        super().__init__(message)
        self.too_long = too_long


class Setback(Exception):
    """Worth another try. Without `blame`, the request never arrived, so it cannot be the cause."""

    def __init__(self, message: str, blame: int = ERROR, overloaded: bool = False) -> None:
        super().__init__(message)
        self.blame, self.overloaded = blame, overloaded


class Busy(Setback):
    """The server is up, and asks us to come back later."""

    def __init__(self, message: str, retry_after: float | None) -> None:
        super().__init__(message, blame=0, overloaded=True)
        self.retry_after = retry_after


class Misdirected(Setback):
    """A wrong URL, model or key, unless the server has answered before: a proxy says this of an outage."""


class Redactor:
    """Makes a server's words fit for one line of a log. It may have quoted the request's headers."""

    def __init__(self, keys: Iterable[str]) -> None:
        secrets = (key for key in keys if key != NO_KEY)
        forms = {form for key in secrets for form in (key, json.dumps(key)[1:-1], quote(key, safe=""))}
        self._keys = re.compile("|".join(map(re.escape, sorted(forms, key=len, reverse=True))) or "(?!)")

    def __call__(self, text: object) -> str:
        line = " ".join(self._keys.sub("[key]", str(text)).split())[:_LONGEST_MESSAGE]
        return "".join(each if each.isprintable() else "?" for each in line)


def judge(url: str, status: int, body: object, retry_after: str | None, redact: Redactor) -> Exception:
    """What to raise for an answer that is not a success. `body` is its `error`, or all of it."""
    if status == 401:  # Not quoted, since some servers show a part of the key.
        return InputError(f"{url} refused the API key (401): check --api_keys")
    fields = body if isinstance(body, dict) else {}
    said = redact(fields.get("message") or fields.get("detail") or body or "")
    message = f"answered {status}" + (f": {said}" if said and status != 403 else "")
    wait = _seconds_until(retry_after)
    if status == 429 or (status >= 500 and wait is not None):
        return Busy(message, wait)
    if _BLIND.search(said):
        return InputError(f"{url} cannot be shown these pictures: {said}")
    if status < 400 or status in (403, 404, 405):
        return Misdirected(message)
    if status >= 500 or status in (408, 409):
        return Setback(message, overloaded=status in (503, 504))
    too_long = status == 413 or _TOO_LONG.search(f"{said} {fields.get('code')} {fields.get('type')}")
    return Refusal(f"{url} {message}", bool(too_long))


def _seconds_until(retry_after: str | None) -> float | None:
    """The header holds a number of seconds, or a date."""
    text = (retry_after or "").strip()
    if re.fullmatch(r"[0-9]{1,12}(?:\.[0-9]+)?", text):
        return float(text)
    try:
        date = email.utils.parsedate_to_datetime(text)
        return max(0.0, date.replace(tzinfo=date.tzinfo or UTC).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
