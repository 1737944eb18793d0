"""What a chat API gives back: an answer without the model's reasoning, or the reason that there is none."""

import math
import re
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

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


def reply_in(choices: list[dict[str, Any]]) -> Reply | Failure:
    """The answer in a chat completion's first choice, or a failure if it is empty or cut off."""
    if not choices:
        return Failure("gave an empty reply", 200)
    choice = choices[0]
    message = choice["message"]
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
    """Where the answer starts. Only the closing tag is looked for: some servers put the opening one in the prompt."""
    reasoning = _REASONING.match(content)
    return reasoning.end() if reasoning else 0


def _tokens_of(answer: str, tokens: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The tokens from the answer's first on, or none if they do not spell it."""
    texts = [token.get("token", "") for token in tokens]
    start = "".join(texts).rfind(answer)
    if start < 0:
        return []
    return [token for token, end in zip(tokens, accumulate(map(len, texts)), strict=True) if end > start]
