"""Questions to an OpenAI-compatible chat API: what is sent, what is waited out, and what counts as a reply."""

import json
import math
import os
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from itertools import accumulate
from typing import Any

import httpx2
import openai

from potstill.errors import BadInput
from potstill.labelling.redaction import Secrets
from potstill.progress import duration, say

KEY_VARIABLE = "POTSTILL_API_KEY"

_RETRIES = 5
_RATE_LIMIT_SECONDS = 600
_FIRST_WAIT_SECONDS, _LONGEST_WAIT_SECONDS = 0.5, 30
_NOTICE_SECONDS = 20
_TIMEOUT = httpx2.Timeout(120, connect=10)
_QUOTED_CHARACTERS = 300
_REASONING = re.compile(r".*</think(?:ing)?>", re.DOTALL | re.IGNORECASE)
_UNFINISHED_REASONING = re.compile(r"<think(?:ing)?>", re.IGNORECASE)


@dataclass(frozen=True)
class Reply:
    """A whole answer without the model's reasoning, and its probability, which is NaN if the API gives none."""

    text: str
    confidence: float


@dataclass(frozen=True)
class Failure:
    """Why a request got no answer. Unlike the client's exceptions, it holds no credentials."""

    reason: str
    status: int | None = None
    """None if the API was not reached."""
    is_wrong_address: bool = False

    @property
    def is_refusal(self) -> bool:
        """Whether the API may have objected to this request alone."""
        return self.status in (200, 400, 403, 413, 415, 422, 451) and not self.is_wrong_address

    @property
    def is_server_error(self) -> bool:
        """Whether the API failed at its own work, which may pass."""
        return self.status is not None and (self.status in (408, 409) or self.status >= 500)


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
        self.model, self.shown_url = model, self._secrets.hide(f"{self._base_url}/chat/completions")
        self._takes_logprobs: bool | None = None
        self._stopped, self._next_notice = threading.Event(), -math.inf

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
        deadline, backoff, errors = time.monotonic() + _RATE_LIMIT_SECONDS, _FIRST_WAIT_SECONDS, 0
        while True:
            asked_wait = 0.0
            try:
                return self._read(self._client.post("/chat/completions", body=request, cast_to=str))
            except openai.APIConnectionError as error:
                failure = Failure(f"cannot be reached: {self._quote(str(error.__cause__ or error))}")
            except openai.APIStatusError as error:
                status, asked_wait = error.status_code, _retry_after(error.response.headers.get("retry-after", ""))
                is_wrong_address = status < 400 or status in (404, 405)
                failure = Failure(f"answered {status}: {self._quote(error.body)}", status, is_wrong_address)
                # An empty account is reported as a rate limit too, but no wait mends it.
                if not (status == 429 or failure.is_server_error) or error.code == "insufficient_quota":
                    return failure
            if failure.status != 429:
                errors += 1
            if errors > _RETRIES:
                return Failure(f"was tried {errors} times, and {failure.reason}", failure.status)
            wait, backoff = asked_wait or backoff, min(2 * backoff, _LONGEST_WAIT_SECONDS)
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
            return _reply_in(completion["choices"])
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
    raise BadInput("--url is no web address. Give the API's base, as in https://HOST/v1.")


def _retry_after(header: str) -> float:
    """The seconds that a Retry-After header asks for, or 0."""
    with suppress(ValueError):
        return max(0.0, float(header))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(header).timestamp() - time.time())
    return 0.0


def _reply_in(choices: list[dict[str, Any]]) -> Reply | Failure:
    if not choices:
        return Failure("gave an empty reply", 200)
    choice, message = choices[0], choices[0]["message"]
    content = message.get("content") or ""
    text = content[_end_of_reasoning(content) :].strip()
    if choice.get("finish_reason") in ("length", "content_filter", "error") or _UNFINISHED_REASONING.search(text):
        return Failure("gave a reply that is cut off", 200)
    if not text:
        return Failure("gave an empty reply", 200)
    tokens = (choice.get("logprobs") or {}).get("content") or []
    if text != content.strip() or message.get("reasoning_content") or message.get("reasoning"):
        tokens = _tokens_of(text, tokens)
    return Reply(text, math.exp(sum(token["logprob"] for token in tokens)) if tokens else math.nan)


def _end_of_reasoning(content: str) -> int:
    """The opening tag is not looked for, because some servers make it part of the prompt."""
    reasoning = _REASONING.match(content)
    return reasoning.end() if reasoning else 0


def _tokens_of(answer: str, tokens: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tokens from the answer's first on, or none if they do not spell it."""
    texts = [token.get("token", "") for token in tokens]
    start = "".join(texts).rfind(answer)
    if start < 0:
        return []
    return [token for token, end in zip(tokens, accumulate(map(len, texts)), strict=True) if end > start]
