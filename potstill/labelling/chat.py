"""Questions to an OpenAI-compatible chat API: what is sent, and which failures are waited out."""

import json
import math
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2
import openai

from potstill.errors import BadInput
from potstill.labelling.redaction import Secrets
from potstill.labelling.replies import Failure, Reply, reply_in
from potstill.progress import duration, say

KEY_VARIABLE = "POTSTILL_API_KEY"

_RETRIES = 5
_RATE_LIMIT_SECONDS = 600
_FIRST_WAIT_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 30
_NOTICE_SECONDS = 20
_TIMEOUT = httpx2.Timeout(120, connect=10)
_QUOTED_CHARACTERS = 300


class Chat:
    """One model at one URL. Any thread may ask, inside `connected`."""

    def __init__(self, url: str, model: str) -> None:
        parsed = _parsed(url)
        # Its own variable, so that a key for one provider is never sent to another unasked.
        self._key = os.environ.get(KEY_VARIABLE, "").strip()
        if not (self._key.isascii() and self._key.isprintable()):
            raise BadInput(f"{KEY_VARIABLE} holds a line break or another character that no key has. Set it again.")
        self._query = parsed.params
        self._secrets = Secrets([self._key, parsed.username, parsed.password, *self._query.values()])
        plain_url = str(parsed.copy_with(userinfo=b"", query=None, fragment=None))
        self._base_url = plain_url.rstrip("/").removesuffix("/chat/completions")
        self.model = model
        self.shown_url = self._secrets.hide(f"{self._base_url}/chat/completions")
        self._takes_logprobs: bool | None = None
        self._stopped = threading.Event()
        self._next_notice = -math.inf

    @contextmanager
    def connected(self) -> Iterator[None]:
        """Open the client, which goes through the proxy that the environment names."""
        http_client = None
        # Python would chain the cause, which may quote the proxy's password.
        with suppress(ImportError, ValueError, httpx2.InvalidURL):
            http_client = httpx2.Client(follow_redirects=False, event_hooks={"request": [self._set_headers]})
        if http_client is None:
            raise BadInput(
                "The proxy in HTTPS_PROXY, HTTP_PROXY or ALL_PROXY cannot be used, or NO_PROXY cannot be read. "
                "Give the proxy as http://HOST:PORT. For a SOCKS proxy, run: pip install socksio"
            )
        self._client = openai.OpenAI(
            api_key="replaced in _set_headers",
            base_url=self._base_url,
            default_query=dict(self._query),
            timeout=_TIMEOUT,
            # The client's own waits cannot be interrupted, and give a rate limit no more time than an outage.
            max_retries=0,
            http_client=http_client,
        )
        with self._client, self._secrets.hidden_in_logs("openai", "httpx2", "httpcore2"):
            yield

    def stop(self) -> None:
        """End all waits for a retry."""
        self._stopped.set()

    def ask(self, prompt: str, image_address: str) -> Reply | Failure:
        """Ask about one image, with log-probabilities unless the model turns out to reject them."""
        content = [{"type": "text", "text": prompt}, {"type": "image_url", "image_url": {"url": image_address}}]
        request = {"model": self.model, "messages": [{"role": "user", "content": content}]}
        if self._takes_logprobs is False:
            return self._send_patiently(request)
        outcome = self._send_patiently(request | {"logprobs": True})
        if isinstance(outcome, Reply):
            self._takes_logprobs = True
        elif "logprob" in outcome.reason.lower() or (outcome.status in (400, 403, 422) and not self._takes_logprobs):
            outcome = self._send_patiently(request)
            if isinstance(outcome, Reply):
                self._takes_logprobs = False
        return outcome

    def _set_headers(self, request: httpx2.Request) -> None:
        """Replace all of the client's, which describe this machine and take values from OPENAI_* variables."""
        request.headers = httpx2.Headers(
            {
                "Host": request.url.netloc.decode(),
                "Accept": "application/json",
                "Content-Type": "application/json",
                "Content-Length": str(len(request.content)),
                "User-Agent": "potstill",
            }
        )
        if self._key:
            request.headers["Authorization"] = f"Bearer {self._key}"

    def _send_patiently(self, request: dict[str, Any]) -> Reply | Failure:
        """Send a request, and again after a rate limit, an outage or a server error, with growing waits."""
        deadline = time.monotonic() + _RATE_LIMIT_SECONDS
        backoff = _FIRST_WAIT_SECONDS
        errors = 0
        while True:
            asked_wait = 0.0
            try:
                return self._read(self._client.post("/chat/completions", body=request, cast_to=str))
            except openai.APIConnectionError as error:
                failure = Failure(f"cannot be reached: {self._quote(str(error.__cause__ or error))}")
            except openai.APIStatusError as error:
                status = error.status_code
                asked_wait = _retry_after(error.response.headers.get("retry-after", ""))
                is_wrong_address = status < 400 or status in (404, 405)
                failure = Failure(f"answered {status}: {self._quote(error.body)}", status, is_wrong_address)
                # An empty account is reported as a rate limit too, but no wait mends it.
                if not (status == 429 or failure.is_server_error) or error.code == "insufficient_quota":
                    return failure
            if failure.status != 429:
                errors += 1
            if errors > _RETRIES:
                return Failure(f"was tried {errors} times, and {failure.reason}", failure.status)
            wait = asked_wait or backoff
            backoff = min(2 * backoff, _LONGEST_WAIT_SECONDS)
            if time.monotonic() + wait > deadline:
                return Failure(f"{failure.reason}, for longer than {duration(_RATE_LIMIT_SECONDS)}", failure.status)
            if time.monotonic() >= self._next_notice:
                self._next_notice = time.monotonic() + _NOTICE_SECONDS
                cause = "Waiting out a rate limit" if failure.status == 429 else "Waiting to try again"
                say(f"  {cause}, for {wait:.3g} s: {self.shown_url} {failure.reason}")
            if self._stopped.wait(wait):
                return failure

    def _read(self, body: str) -> Reply | Failure:
        try:
            completion = json.loads(body)
            if completion.get("error"):
                return Failure(f"answered with an error: {self._quote(completion['error'])}", 200)
            return reply_in(completion["choices"])
        except (ValueError, LookupError, TypeError, AttributeError):
            return Failure(f"gave no chat completion: {self._quote(body)}", 200, is_wrong_address=True)

    def _quote(self, said: object) -> str:
        """What the API said, shortened and without credentials."""
        if isinstance(said, dict):
            said = said.get("message") or said
        return repr(self._secrets.hide(str(said)[: 2 * _QUOTED_CHARACTERS])[:_QUOTED_CHARACTERS])


def _parsed(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL, ValueError):
        parsed = httpx2.URL(url)
        if parsed.scheme in ("http", "https") and parsed.host:
            return parsed
    # It is not quoted, because a password in it could not be told from the rest.
    raise BadInput("--url is not a web address. Give the API's base, as in https://HOST/v1.")


def _retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, or 0."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0
