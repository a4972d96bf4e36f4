"""HTTP to one server. Every failure leaves here as one of `faults`, or as InputError."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import aiohttp
import httpx2
import openai

from recaption import __version__
from recaption.errors import InputError
from recaption.rewrite.remote.faults import DROPPED, TIMED_OUT, Redactor, Setback, judge

CONNECT_SECONDS, LISTING_SECONDS = 10.0, 30.0
_KEEP_ALIVE_SECONDS = 3.0  # Uvicorn and llama.cpp close after 5, which would race with our next request.
_FRAMING = (b"host", b"content-length")


class Client:
    """Sends and takes plain JSON: building `openai`'s typed objects would cost more than all the rest."""

    def __init__(self, url: str, key: str, timeout: float, redact: Redactor) -> None:
        self.url, self.redact, self._timeout = url, redact, timeout
        self._headers = [
            (b"authorization", f"Bearer {key}".encode()),
            (b"content-type", b"application/json"),
            (b"user-agent", f"recaption/{__version__}".encode()),
        ]
        # The default transport takes twice the CPU time. No proxy or redirect takes a key elsewhere.
        http = openai.DefaultAioHttpClient(
            trust_env=False,
            # Loading the certificates is slow, and plain HTTP needs none.
            verify=httpx2.create_ssl_context() if url.lower().startswith("https") else False,
            follow_redirects=False,
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=_KEEP_ALIVE_SECONDS),  # 0 is no limit.
            event_hooks={"request": [self._set_headers]},
        )
        limit = httpx2.Timeout(timeout, connect=min(timeout, CONNECT_SECONDS))
        self._api = openai.AsyncOpenAI(
            base_url=url, api_key=key, timeout=limit, max_retries=0, http_client=http
        )

    async def get(self, route: str) -> Any:
        seconds = min(self._timeout, LISTING_SECONDS)
        with self._translating(seconds):
            limit = httpx2.Timeout(seconds, connect=min(seconds, CONNECT_SECONDS))
            return json.loads(
                await self._api.get(self.url + route, cast_to=bytes, options={"timeout": limit})
            )

    async def post(self, route: str, body: Mapping[str, object]) -> Any:
        content = json.dumps(body).encode()
        with self._translating(self._timeout):
            answer = json.loads(await self._api.post(self.url + route, cast_to=bytes, content=content))
        return self._unless_error(answer)

    async def stream(self, route: str, body: Mapping[str, object], on_event: Callable[[Any], None]) -> None:
        content = json.dumps({**body, "stream": True}).encode()
        with self._translating(self._timeout):
            events = await self._api.post(
                self.url + route,
                cast_to=object,
                content=content,
                stream=True,
                stream_cls=openai.AsyncStream[object],
            )
            async with events:
                async for event in events:
                    on_event(self._unless_error(event))

    async def close(self) -> None:
        await self._api.close()

    async def _set_headers(self, request: httpx2.Request) -> None:
        """Drop what `openai` takes from OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and so on for another host."""
        framing = [(name, value) for name, value in request.headers.raw if name.lower() in _FRAMING]
        request.headers = httpx2.Headers(framing + self._headers)

    def _unless_error(self, answer: Any) -> Any:
        if isinstance(answer, dict) and (answer.get("error") or answer.get("object") == "error"):
            raise self._judge_within(answer.get("error") or answer)
        return answer

    def _judge_within(self, error: object) -> Exception:
        """An error that came after the status 200 has its own status as its `code`, if anywhere."""
        code = error.get("code") if isinstance(error, dict) else None
        return judge(
            self.url, code if isinstance(code, int) and code >= 400 else 500, error, None, self.redact
        )

    @contextmanager
    def _translating(self, seconds: float) -> Iterator[None]:
        """The causes are cut off, since they hold the request and so its key."""
        try:
            yield
        except openai.APIStatusError as error:
            retry_after = error.response.headers.get("retry-after")
            raise judge(self.url, error.status_code, error.body, retry_after, self.redact) from None
        except (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
            raise self._broken(error, seconds) from None
        except openai.APIError as error:
            raise self._judge_within(error.body) from None
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise Setback("answered with something that is not JSON") from None

    def _broken(self, error: BaseException, seconds: float) -> Exception:
        # Only aiohttp's own error tells a refused connection from a dropped one, or from a time-out.
        while error.__cause__ and not isinstance(error, aiohttp.ClientError):
            error = error.__cause__
        if isinstance(error, aiohttp.ClientSSLError):
            return InputError(
                f"{self.url} cannot be reached over TLS: {self.redact(error.__cause__ or error)}"
            )
        if isinstance(error, aiohttp.ClientConnectorError):
            is_refused = isinstance(error.os_error, ConnectionRefusedError)
            cause = "connection refused" if is_refused else self.redact(error.strerror or error.os_error)
            return Setback(f"cannot be reached: {cause}", blame=0)
        if isinstance(error, aiohttp.ConnectionTimeoutError):
            return Setback("cannot be reached: connecting timed out", blame=0)
        if isinstance(error, TimeoutError):
            return Setback(f"sent nothing for {seconds:g} s", TIMED_OUT, overloaded=True)
        return Setback("broke off the connection", DROPPED)
