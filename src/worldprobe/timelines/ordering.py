"""The training order of checkpoints, from the counters in their labels."""

import re
from collections.abc import Hashable, Sequence
from itertools import pairwise, takewhile

from worldprobe.core.errors import InputError

_NUMBER = re.compile(r"(\d+(?:[_,]\d{3}(?!\d))*(?:\.\d+)?(?:e\+?\d+)?)([kKmM](?![A-Za-z]))?")
_COMMIT_HASH = re.compile(r"\b(?=\d*[a-f])[0-9a-f]{6,}\b")
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6}
_COUNTER_WORD = re.compile(r"(step|epoch|iter|iteration|update|episode|frame)s?[\W_]*$", re.IGNORECASE)
_FINAL_WORD = re.compile(r"final|last|latest|best", re.IGNORECASE)


def _parse_number(match: re.Match[str]) -> float:
    """Return the value of a match of `_NUMBER`, such as "10k", "1.5M", "1e5" or "10_000"."""
    return float(re.sub("[_,]", "", match[1])) * _MULTIPLIERS[(match[2] or "").lower()]


def _find_counters(labels: Sequence[str]) -> dict[str, dict[int, tuple[float, ...]]]:
    """Group `labels` by the text before their counter, and return each one's sort key by its index.

    The counter is the first number that varies among labels with the same text before it, and must be whole. Later
    whole numbers break ties, so that a suffix such as a loss or a commit hash plays no other part.
    """
    matches = {index: list(_NUMBER.finditer(label)) for index, label in enumerate(labels)}
    groups: dict[str, dict[int, tuple[float, ...]]] = {}
    for position in range(max(map(len, matches.values()))):
        candidates: dict[str, dict[int, tuple[float, ...]]] = {}
        for index, found in matches.items():
            if len(found) > position:
                prefix = labels[index][: found[position].start()]
                candidates.setdefault(prefix, {})[index] = tuple(map(_parse_number, found[position:]))
        for prefix, keys in candidates.items():
            if len(counters := {key[0] for key in keys.values()}) > 1:
                matches = {index: found for index, found in matches.items() if index not in keys}
                if all(counter.is_integer() for counter in counters):
                    groups[prefix] = {index: tuple(takewhile(float.is_integer, key)) for index, key in keys.items()}
    return groups


def sort_checkpoint_labels[Label: Hashable](labels: Sequence[Label]) -> list[Label]:
    """Return `labels` in training order.

    They keep their order unless their counters contradict it. They are then sorted by a counter that all of them
    share, if it is named as a count of steps or epochs, or if their order is the lexicographic one that `sorted()`
    gives, with "step_10000" before "step_2000".

    Raises:
        InputError: If the labels contradict the given order and do not determine another.
    """
    texts = [str(label) for label in labels]
    unhashed_texts = [_COMMIT_HASH.sub("", text) for text in texts]
    groups = _find_counters(unhashed_texts)
    has_one_template = len({_NUMBER.sub("", text) for text in unhashed_texts}) == 1
    numbered_indices = {index for keys in groups.values() for index in keys}
    for index in range(max(numbered_indices, default=0)):
        if index not in numbered_indices and _FINAL_WORD.search(texts[index].rsplit("/", 1)[-1]):
            raise InputError(_describe_ambiguity(texts[index], texts[max(numbered_indices)]))
    for prefix, keys in groups.items():
        inversion = next((pair for pair in pairwise(keys) if keys[pair[0]] > keys[pair[1]]), None)
        if inversion is None:
            continue
        if len(keys) == len(texts) and ((has_one_template and _COUNTER_WORD.search(prefix)) or texts == sorted(texts)):
            return [labels[index] for index in sorted(keys, key=keys.__getitem__)]
        raise InputError(_describe_ambiguity(texts[inversion[0]], texts[inversion[1]]))
    return list(labels)


def _describe_ambiguity(earlier_label: str, later_label: str) -> str:
    return (
        f"The order of the checkpoints is ambiguous: {earlier_label!r} comes before {later_label!r}. "
        'Start each label with its training step, as in {"step 1 warmup": ..., "step 2 final": ...}.'
    )
