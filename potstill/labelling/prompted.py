"""Labels from a vision-language model behind an OpenAI-compatible chat endpoint."""

import re
import time
from collections import deque
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait

import numpy as np

from potstill.data.images import data_address, reduced_jpeg
from potstill.data.photos import Photos
from potstill.errors import BadInput, CannotMeasure, PotstillError
from potstill.labelling.chat import KEY_VARIABLE, Chat
from potstill.labelling.replies import Failure, Reply
from potstill.locations import Location
from potstill.progress import progress, say
from potstill.spec import Head, name_key
from potstill.store import PAID_KIND, Store, locked, make_key

NO_ANSWER = -1

_IMAGE_SIZE = 512
_REQUESTS_AT_ONCE = 4
_REFUSALS_IN_A_ROW = 5
_SAVE_SECONDS = 10
_ANSWERS_VERSION = 2


class Endpoint:
    """Asks a model for each photo's class, and stores its answers. A failure is never stored."""

    def __init__(self, url: str, model: str, head: Head, descriptions: dict[str, list[str]]) -> None:
        self.chat = Chat(url, model)
        self.head = head
        lines = [f"- {name}" + "".join(f": {text}" for text in descriptions.get(name, ())) for name in head.classes]
        self.prompt = "\n".join(["Which class fits this photo best?", *lines, "Answer with the class's name alone."])
        self._question = (url.rstrip("/").removesuffix("/chat/completions") + "/chat/completions", model, self.prompt)
        self._key = ""
        self._white: float | None = None
        self._paths: dict[str, Location] = {}
        self._answers: dict[str, np.ndarray] = {}
        self._unsaved: deque[tuple[str, np.ndarray]] = deque()
        self._has_replied = False

    def label(self, photos: Photos, store: Store) -> tuple[np.ndarray, np.ndarray]:
        """Each photo's class or `NO_ANSWER`, and the confidence, which is NaN unless the API gives probabilities."""
        self._paths = dict(zip(photos.ids, photos.paths, strict=True))
        self._white = photos.white
        # Answers were paid for, so the key of 8-bit photos must stay as it is.
        question = (*self._question, photos.white) if len(photos.deep) else self._question
        self._key = make_key(*question, _ANSWERS_VERSION)
        # A second process waits, and does not pay for the same answers.
        with locked(store.root / PAID_KIND / self._key):
            # The first version stored failures as `NO_ANSWER` too, so only its classes can be trusted.
            earlier = store.find_rows(PAID_KIND, make_key(*question), photos.ids)
            self._answers = {image: answer for image, answer in earlier.items() if answer[0] != NO_ANSWER}
            self._answers |= store.find_rows(PAID_KIND, self._key, photos.ids)
            if missing := [image for image in self._paths if image not in self._answers]:
                try:
                    with self.chat.connected(), ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
                        try:
                            self._ask_all(missing, pool, store)
                        finally:
                            self.chat.stop()
                finally:
                    self._save(store)
        if refused := sum(image not in self._answers for image in photos.ids):
            say(f"  No answer for {refused:,} of {len(photos.ids):,} photos. The same command asks about them again.")
        answers = np.array([self._answers.get(image, (NO_ANSWER, np.nan)) for image in photos.ids])
        return answers[:, 0].astype(int), answers[:, 1]

    def _ask_all(self, images: list[str], pool: ThreadPoolExecutor, store: Store) -> None:
        """Ask about each image, a few at a time. Skips what the API refuses, and raises if it refuses everything."""
        waiting = deque(images)
        refusals = 0
        saved_at = time.monotonic()
        asked: dict[Future[Failure | None], str] = {}
        last_failure = None
        with progress(f"Asking {self.chat.model}", len(images)) as advance:
            while waiting or asked:
                # One at a time until the first reply, so that a wrong key or model costs few requests.
                while waiting and len(asked) < (_REQUESTS_AT_ONCE if self._has_replied else 1):
                    image = waiting.popleft()
                    asked[pool.submit(self._ask, image)] = image
                for future in wait(asked, _SAVE_SECONDS, FIRST_COMPLETED).done:
                    image = asked.pop(future)
                    failure = future.result()
                    advance(1)
                    if failure is None:
                        refusals = 0
                        continue
                    if not (failure.is_refusal or failure.is_server_error):
                        raise self._error(failure)
                    refusals += 1
                    last_failure = failure
                    if failure.is_server_error or refusals == _REFUSALS_IN_A_ROW:
                        self._check_that_it_answers(failure, waiting)
                        refusals = 0
                    say(f"  {self._paths[image]}: the API {failure.reason}")
                if time.monotonic() - saved_at >= _SAVE_SECONDS:
                    self._save(store)
                    saved_at = time.monotonic()
        # An API that stops answering near the end leaves no room for a full run of refusals.
        ends_unanswered = len(images) > 1 and not any(image in self._answers for image in images[-2:])
        if last_failure and (ends_unanswered or not self._answers):
            self._check_that_it_answers(last_failure, waiting)

    def _check_that_it_answers(self, failure: Failure, waiting: deque[str]) -> None:
        """Tell photos that the API refuses from an API that refuses everything, by asking about another photo."""
        # Without an answered photo it takes the last, because neighbours are often alike.
        candidates = list(self._answers) or ([waiting.pop()] if waiting else [])
        if not candidates or self._ask(candidates[-1]):
            raise self._error(failure)

    def _ask(self, image: str) -> Failure | None:
        """Ask about one image. The answer is noted on this thread, so that it is kept even if the run is stopping."""
        jpeg = reduced_jpeg(self._paths[image], _IMAGE_SIZE, quality=85, white=self._white)
        outcome = self.chat.ask(self.prompt, data_address("image/jpeg", jpeg))
        if not isinstance(outcome, Reply):
            return outcome
        self._has_replied = True
        if image not in self._answers:
            self._answers[image] = np.array([self._class_in(outcome.text), outcome.confidence])
            self._unsaved.append((image, self._answers[image]))
        return None

    def _save(self, store: Store) -> None:
        store.add_rows(PAID_KIND, self._key, dict(self._unsaved.popleft() for _ in range(len(self._unsaved))))

    def _error(self, failure: Failure) -> PotstillError:
        said = f"{self.chat.shown_url} {failure.reason}."
        if not self._has_replied:
            if failure.status == 401 or (failure.status == 403 and not self._answers):
                return BadInput(f"{said} Put its key in {KEY_VARIABLE}.")
            if failure.is_wrong_address:
                return BadInput(f"{said} Check --url and --model. Redirects are not followed.")
        if failure.status in (None, 429) or failure.is_server_error:
            return CannotMeasure(f"{said} Run again later: the answers so far are kept.")
        return CannotMeasure(f"{said} Check your account and --model, and run again: the answers so far are kept.")

    def _class_in(self, text: str) -> int:
        """The class that a reply is, or the only one that it names."""
        said = name_key(text.replace("_", " "))
        classes = [name_key(name.replace("_", " ")) for name in self.head.classes]
        named = [name for name in classes if re.search(rf"(?<!\w){re.escape(name)}(?!\w)", said)]
        # A reply of `living room` does not also name the class `room`.
        named = [name for name in named if not any(name != other and name in other for other in named)]
        return classes.index(named[0]) if len(named) == 1 else NO_ANSWER
