"""HTTP to one server. Every failure leaves here as one of `faults`, or as InputError."""

import asyncio
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager, suppress
from typing import Any

import aiohttp
import httpx2
import openai

from recaption import __version__
from recaption.errors import InputError
from recaption.rewrite.remote.faults import DROPPED, TIMED_OUT, Redactor, Setback, judge
from recaption.rewrite.remote.wire import dig
from recaption.rewrite.remote_args import NO_KEY

CONNECT_SECONDS, LISTING_SECONDS = 10.0, 30.0
_KEEP_ALIVE_SECONDS = 3.0  # Uvicorn and llama.cpp close after 5, which would race with our next request.


class Client:
    """`openai`'s transport and stream reader, with plain JSON in requests that are built here.

    Its own way to build one doubles the CPU time, and adds what OPENAI_ORG_ID, OPENAI_CUSTOM_HEADERS and
    the like hold for another host.
    """

    def __init__(self, url: str, key: str, timeout: float, redact: Redactor) -> None:
        self.url, self.redact, self._timeout = url, redact, timeout
        self._address = functools.cache(lambda route: httpx2.URL(url + route))
        self._headers = [
            (b"authorization", f"Bearer {key}".encode()),
            (b"content-type", b"application/json"),
            (b"user-agent", f"recaption/{__version__}".encode()),
        ]
        self._http = openai.DefaultAioHttpClient(
            trust_env=False,  # Neither a proxy nor a redirect takes a key elsewhere.
            follow_redirects=False,
            # Loading the certificates is slow, and plain HTTP needs none.
            verify=httpx2.create_ssl_context() if url.lower().startswith("https") else False,
            limits=httpx2.Limits(max_connections=0, keepalive_expiry=_KEEP_ALIVE_SECONDS),  # 0 is no limit.
        )
        self._api = openai.AsyncOpenAI(base_url=url, api_key=NO_KEY, http_client=self._http)

    async def get(self, route: str) -> Any:
        with self._translating(seconds := min(self._timeout, LISTING_SECONDS)):
            return json.loads((await self._send(route, None, seconds)).content)

    async def post(self, route: str, body: Mapping[str, object]) -> Any:
        with self._translating(self._timeout):
            return self._unless_error(json.loads((await self._send(route, body, self._timeout)).content))

    async def stream(self, route: str, body: Mapping[str, object], on_event: Callable[[Any], None]) -> None:
        with self._translating(self._timeout):
            response = await self._send(route, {**body, "stream": True}, self._timeout, stream=True)
            async with openai.AsyncStream(cast_to=object, response=response, client=self._api) as events:
                async for event in events:
                    on_event(self._unless_error(event))

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _send(
        self, route: str, body: Mapping[str, object] | None, seconds: float, stream: bool = False
    ) -> httpx2.Response:
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
        limits = {"timeout": {"connect": min(seconds, CONNECT_SECONDS), "read": seconds}}
        request = httpx2.Request(
            method, self._address(route), headers=self._headers, content=content, extensions=limits
        )
        async with asyncio.timeout(seconds):  # The read limit would not end an upload that nobody takes.
            response = await self._http.send(request, stream=stream)
        if response.is_success:
            return response
        async with aclosing(response):
            said: Any = (await response.aread()).decode(errors="replace")
        with suppress(ValueError, RecursionError):
            said = json.loads(said)
        retry_after = response.headers.get("retry-after")
        raise judge(self.url, response.status_code, dig(said, "error") or said, retry_after, self.redact)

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
        except (openai.APIConnectionError, httpx2.HTTPError, aiohttp.ClientError, OSError) as error:
            raise self._broken(error, seconds) from None
        except openai.APIError as error:
            raise self._judge_within(error.body) from None
        except (json.JSONDecodeError, UnicodeDecodeError, RecursionError):
            raise Setback("answered with something that is not JSON") from None

    def _broken(self, error: BaseException, seconds: float) -> Exception:
        # Only aiohttp's own error tells a refused connection from a dropped one, or from a time-out.
        while error.__cause__ and not isinstance(error, aiohttp.ClientError | TimeoutError):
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
