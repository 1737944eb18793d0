"""Labels from a vision-language model behind an OpenAI-compatible chat endpoint."""

import json
import math
import os
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import urllib3

from potstill.data.images import data_address, reduced_jpeg
from potstill.data.parallel import parallel_map
from potstill.data.photos import Photos
from potstill.errors import BadInput, CannotMeasure
from potstill.progress import say
from potstill.spec import Head, name_key
from potstill.store import PAID_KIND, Store, make_key

KEY_VARIABLE = "POTSTILL_API_KEY"
NO_ANSWER = -1

_IMAGE_SIZE = 512
_REQUESTS_AT_ONCE = 4
_RETRIES = 5
_RETRY = urllib3.Retry(
    total=_RETRIES,
    backoff_factor=0.5,
    status_forcelist=(408, 409, 429, 500, 502, 503, 504),
    allowed_methods=None,
    raise_on_status=False,
    retry_after_max=60,
)
_TIMEOUT = urllib3.Timeout(connect=10, read=120)


class Endpoint:
    def __init__(self, url: str, model: str, head: Head, descriptions: dict[str, list[str]]) -> None:
        if not re.match(r"https?://[^/\s]", url):
            raise BadInput(f"--url {url} is no web address. Give the API's base, which usually ends in /v1.")
        self.url, self.model = url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions", model
        self.head, self.pool = head, urllib3.PoolManager(maxsize=_REQUESTS_AT_ONCE, timeout=_TIMEOUT)
        lines = [f"- {name}" + "".join(f": {text}" for text in descriptions.get(name, ())) for name in head.classes]
        self.prompt = "\n".join(["Which class fits this photo best?", *lines, "Answer with the class's name alone."])
        self._with_logprobs, self._has_answered = True, False

    def label(self, photos: Photos, store: Store) -> tuple[np.ndarray, np.ndarray]:
        """Each photo's class or `NO_ANSWER`, and the confidence, which is NaN unless the API gives probabilities."""

        def compute(missing: np.ndarray) -> Iterator[np.ndarray]:
            self._has_answered = len(missing) < len(set(photos.ids))
            # The first alone, so that a wrong key or model costs one request.
            yield self._ask(photos.paths[missing[0]])
            yield from parallel_map(self._ask, (photos.paths[row] for row in missing[1:]), _REQUESTS_AT_ONCE)

        key = make_key(self.url, self.model, self.prompt)
        answers = store.rows(PAID_KIND, key, photos.ids, compute, f"Asking {self.model}")[:]
        return answers[:, 0].astype(int), answers[:, 1]

    def _ask(self, path: os.PathLike[str]) -> np.ndarray:
        image = {"url": data_address("image/jpeg", reduced_jpeg(path, _IMAGE_SIZE, quality=85))}
        content = [{"type": "text", "text": self.prompt}, {"type": "image_url", "image_url": image}]
        body = {"model": self.model, "messages": [{"role": "user", "content": content}]}
        status, reply = self._post(body | ({"logprobs": True} if self._with_logprobs else {}))
        if status in (400, 403, 422) and not self._has_answered:
            self._with_logprobs = False  # Not every model offers them.
            status, reply = self._post(body)
        if status == 400 and self._has_answered:
            say(f"  {path}: refused ({_message(reply)})")
            return np.array([[NO_ANSWER, np.nan]])
        if status != 200:
            raise _failure(self.url, status, reply)
        try:
            choice = json.loads(reply)["choices"][0]
            text, tokens = choice["message"]["content"] or "", (choice.get("logprobs") or {}).get("content")
            answer = self._class_in(text), math.exp(sum(token["logprob"] for token in tokens)) if tokens else np.nan
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise BadInput(f"{self.url} gave no chat completion: {_message(reply)}. Check the URL.") from error
        self._has_answered = True
        return np.array([answer])

    def _post(self, body: dict[str, Any]) -> tuple[int, bytes]:
        # Its own variable, so that a key for one provider is never sent to another unasked.
        headers = {"Authorization": f"Bearer {key}"} if (key := os.environ.get(KEY_VARIABLE, "").strip()) else {}
        try:
            reply = self.pool.request("POST", self.url, json=body, headers=headers, retries=_RETRY, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise CannotMeasure(
                f"{self.url} cannot be reached ({cause}). Run again: the answers so far are kept."
            ) from error
        return reply.status, reply.data

    def _class_in(self, text: str) -> int:
        """The class that a reply is, or the only one that it names."""
        said, classes = (
            name_key(text.replace("_", " ")),
            [name_key(name.replace("_", " ")) for name in self.head.classes],
        )
        named = [name for name in classes if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", said)]
        named = [name for name in named if not any(name != other and name in other for other in named)]
        return classes.index(named[0]) if len(named) == 1 else NO_ANSWER


def _message(reply: bytes) -> str:
    try:
        return repr(json.loads(reply)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        return repr(reply[:200].decode(errors="replace"))


def _failure(url: str, status: int, reply: bytes) -> Exception:
    said = f"{url} answered {status}: {_message(reply)}."
    if status in _RETRY.status_forcelist:
        return CannotMeasure(f"{said} It was tried {1 + _RETRIES} times. Run again later: the answers so far are kept.")
    return BadInput(
        f"{said} " + (f"Put its key in {KEY_VARIABLE}." if status in (401, 403) else "Check --url and --model.")
    )
