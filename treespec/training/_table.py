"""The primed lookup table: what the model found likely after each few tokens in its own chats."""

import random
from collections.abc import Iterable
from typing import Any

import numpy as np

from treespec.core._accepted import Accepted
from treespec.core._tree import Tree
from treespec.drafters._drafters import Merged
from treespec.drafters._predictor import context_keys
from treespec.drafters._request import TOP_LOGITS
from treespec.drafters._table import SLOT
from treespec.training._chats import Chat

TEMPERATURE, LEAST_CHANCE, MOST_CONTEXTS = 0.6, 0.01, 2**19
LEARNING_RATES = 0.02, 0.01, 0.004, 0.002  # one for each time through the held-out chats


def primed(chats: Iterable[Chat], held_out: list[Chat]) -> Merged:
    """How far to trust each kind of evidence is fitted on `held_out`, which the table never saw."""
    keys, rows, tokens, chances, count = [], [], [], [], 0
    for chat in chats:
        keys.append(context_keys(chat.tokens.numpy())[chat.prompt_length - 1 : -1])
        own = chat.chances(TEMPERATURE).numpy()
        is_kept = own >= LEAST_CHANCE
        rows.append(count + is_kept.nonzero()[0])
        tokens.append(chat.top_tokens.numpy()[is_kept])
        chances.append(own[is_kept])
        count += len(own)
    entries = [np.concatenate(each) for each in (rows, tokens, chances)]
    slots = np.concatenate([_slots(each, *entries) for each in np.concatenate(keys).T])
    # The commonest stay. In a tie the shorter does, as a longer one is looked up only after it.
    slots = slots[np.argsort(-slots["visits"].astype(int), kind="stable")[:MOST_CONTEXTS]]
    drafter = Merged._from_slots(slots)
    _fit_weights(drafter, held_out)
    return drafter


def _slots(
    keys: np.ndarray, rows: np.ndarray, tokens: np.ndarray, chances: np.ndarray
) -> np.ndarray:
    """For each context of one length, the tokens with the greatest mean chance after it."""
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
    """Replays the chats through the learning that each request does anyway."""
    root, rng = Tree([0], [0]), random.Random(0)
    for rate in LEARNING_RATES:
        for chat in rng.sample(chats, len(chats)):
            predictor = drafter._new_predictor()
            predictor.learning_rate, tokens = rate, chat.tokens.tolist()
            request: Any = drafter._start_on(predictor, tokens[: chat.prompt_length])
            tops = (
                each[:, None, :TOP_LOGITS].numpy() for each in (chat.top_logits, chat.top_tokens)
            )
            for token, logits, names in zip(tokens[chat.prompt_length :], *tops, strict=True):
                request._update_from_top(root, Accepted([0], [token], 1), logits, names)
            np.asarray(drafter._predictor.weights)[:] = predictor.weights
