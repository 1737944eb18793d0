"""What people call their splits, in cells and in the names of files and folders."""

import re
from functools import lru_cache

from potstill.spec import name_key

UNLABELLED_SPLIT = "unlabelled"
"""Images without labels, which are never held out."""
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "validate", "dev", "eval", "evaluation"), "val"),
    **dict.fromkeys(("test", "testing", "holdout"), "test"),
}

_UNLABELLED = re.compile(r"(unlabell?ed|unsorted)(?![a-z])")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_GLUED_ENDING = re.compile(r"(set|data|dataset|images|imgs|labels|list)$")


def split_called(name: str) -> str | None:
    """`train`, `val` or `test` if the whole name is a word for that split."""
    return SPLIT_NAMES.get(name_key(name))


def says_unlabelled(name: str) -> bool:
    """Whether a name is like `unlabeled`, `Unsorted` or `unlabelled-2`."""
    return bool(_UNLABELLED.match(name_key(name)))


@lru_cache(maxsize=4096)
def split_within(name: str) -> str | None:
    """The one split that a name mentions, as `seg_train`, `val2017`, `TestImages` and `trainset` do, or None."""
    words = (_GLUED_ENDING.sub("", word.lower()) for word in _WORD.findall(name))
    splits = {SPLIT_NAMES[word] for word in words if word in SPLIT_NAMES}
    return splits.pop() if len(splits) == 1 else None
