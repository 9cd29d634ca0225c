"""Builds the primed lookup table: the tokens that the model found likely after each n-gram."""

import random
from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.drafters._drafters import Merged
from treespec.drafters._lookup import TOP_LOGITS
from treespec.drafters._predictor import context_keys
from treespec.drafters._table import SLOT
from treespec.training._chats import Chat

TEMPERATURE, MIN_CHANCE, MAX_CONTEXTS = 0.6, 0.01, 2**19
LEARNING_RATES = 0.02, 0.01, 0.004, 0.002  # one for each epoch over the held-out chats


def primed_drafter(chats: Iterable[Chat], held_out: list[Chat]) -> Merged:
    """Returns a lookup drafter whose table is built from `chats`.

    The weights with which it merges its sources of guesses are fitted on `held_out`. The table does
    not contain those chats, so the fit does not overrate it.
    """
    keys, rows, tokens, chances, count = [], [], [], [], 0
    for chat in chats:
        keys.append(context_keys(chat.tokens.numpy())[chat.prompt_length - 1 : -1])
        chat_chances = chat.chances(TEMPERATURE).numpy()
        is_kept = chat_chances >= MIN_CHANCE
        rows.append(count + is_kept.nonzero()[0])
        tokens.append(chat.top_tokens.numpy()[is_kept])
        chances.append(chat_chances[is_kept])
        count += len(chat_chances)
    entries = [np.concatenate(each) for each in (rows, tokens, chances)]
    slots = np.concatenate([_slots(each, *entries) for each in np.concatenate(keys).T])
    # Keep the most frequent contexts. In a tie the shorter context wins, because a longer one is
    # looked up only after the shorter one has been found.
    slots = slots[np.argsort(-slots["visits"].astype(int), kind="stable")[:MAX_CONTEXTS]]
    drafter = Merged._from_slots(slots)
    _fit_weights(drafter, held_out)
    return drafter


def _slots(
    keys: np.ndarray, rows: np.ndarray, tokens: np.ndarray, chances: np.ndarray
) -> np.ndarray:
    """Returns a table slot for each distinct context, with the tokens of highest mean probability.

    `keys` has the context of one length at each answer position. The other three arrays are
    parallel: token `tokens[i]` has the probability `chances[i]` at position `rows[i]`.
    """
    unique, contexts, visits = np.unique(keys, return_inverse=True, return_counts=True)
    pairs, places = np.unique(contexts[rows] << 32 | tokens, return_inverse=True)
    owners = pairs >> 32
    means = np.bincount(places, chances) / visits[owners]
    order = np.lexsort((-means, owners))
    ranks = np.arange(len(owners)) - np.searchsorted(owners, owners)
    best, ranks = order[ranks < TOP_LOGITS], ranks[ranks < TOP_LOGITS]
    slots = np.zeros(len(unique), SLOT)
    slots["key"], slots["visits"] = unique, visits.clip(max=255)
    slots["size"] = np.bincount(owners[best], minlength=len(unique))
    slots["tokens"][owners[best], ranks] = pairs[best] & 2**32 - 1
    slots["amounts"][owners[best], ranks] = 65535 * means[best].clip(max=1)
    return np.asarray(slots[unique != 0])


def _fit_weights(drafter: Merged, chats: list[Chat]) -> None:
    """Fits the drafter's weights by replaying the chats through a request's own online learning."""
    rng = random.Random(0)
    for rate in LEARNING_RATES:
        for chat in rng.sample(chats, len(chats)):
            predictor = drafter._new_predictor()
            predictor.learning_rate, tokens = rate, chat.tokens.tolist()
            request: Any = drafter._start_on(predictor, tokens[: chat.prompt_length])
            tops = (
                each[:, None, :TOP_LOGITS].numpy() for each in (chat.top_logits, chat.top_tokens)
            )
            steps = pairwise(tokens[chat.prompt_length - 1 :])
            for (root, token), *top in zip(steps, *tops, strict=True):
                request._update_from_top(Tree([root], [0]), Accepted([0], [token], 1), *top)
            np.asarray(drafter._predictor.weights)[:] = predictor.weights
