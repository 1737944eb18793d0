"""Keeps an endpoint's credentials out of messages and logs, in whatever form the endpoint repeats them."""

import base64
import html
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import quote, unquote

# An endpoint may repeat only a part of a key. Shorter pieces would match ordinary words.
_PIECE_LENGTH = 8


class Secrets(logging.Filter):
    """Strings that must not be shown."""

    def __init__(self, secrets: Iterable[str]) -> None:
        super().__init__()
        pieces = {
            spelling[start : start + _PIECE_LENGTH]
            for secret in secrets
            if secret
            for spelling in _spellings(secret)
            for start in range(max(1, len(spelling) - _PIECE_LENGTH + 1))
        }
        # A lookahead, because the pieces overlap.
        choices = "|".join(map(re.escape, sorted(pieces, key=len, reverse=True)))
        self._pattern = re.compile(f"(?=({choices}))", re.IGNORECASE)

    def hide(self, text: str) -> str:
        """The text with stars in place of every secret, and of every longer piece of one."""
        characters = list(text)
        for match in self._pattern.finditer(text):
            characters[match.start(1) : match.end(1)] = "*" * len(match[1])
        return "".join(characters)

    def filter(self, record: logging.LogRecord) -> bool:
        """Hide the secrets in a log record, and let it pass."""
        record.msg, record.args = self.hide(record.getMessage()), None
        return True

    @contextmanager
    def hidden_in_logs(self, *packages: str) -> Iterator[None]:
        """Filter all that these imported packages log."""
        names = [name for name in list(logging.root.manager.loggerDict) if name.partition(".")[0] in packages]
        for name in names:
            logging.getLogger(name).addFilter(self)
        try:
            yield
        finally:
            for name in names:
                logging.getLogger(name).removeFilter(self)


def _spellings(secret: str) -> set[str]:
    raw = secret.encode(errors="replace")
    in_json = json.dumps(secret)[1:-1]
    escaped = {quote(raw), quote(raw, safe=""), html.escape(secret), in_json, in_json.replace("/", r"\/")}
    # How base64 spells a text depends on how many bytes precede it.
    in_base64 = {base64.b64encode(bytes(shift) + raw).decode() for shift in range(3)}
    return {secret, unquote(secret), raw.hex(), *escaped, *in_base64}
