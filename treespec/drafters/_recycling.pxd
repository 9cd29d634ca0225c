# Token recycling (Luo and others, 2024): the target's likeliest tokens after every verified row,
# accepted or not, are kept as drafts for the next time that the row's last tokens come up.

from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint32_t, uint64_t

from treespec.core._jobs cimport ts_float_at, ts_line
from treespec.core._scan cimport greatest
from treespec.drafters._context cimport RECYCLED, Context, first_key, longer_key
from treespec.drafters._softmax cimport softmax
from treespec.drafters._table cimport FOLLOWERS, Slot, Table, claim, prefetch, trailing_zeros


cdef enum:
    RECYCLED_LENGTHS = 3  # the contexts are the last one, two and three tokens
    MEMORY = 4            # a slot is a moving average of about this many distributions


cdef struct Likeliest:
    int64_t tokens[FOLLOWERS]
    float chances[FOLLOWERS]  # a softmax over these tokens alone
    int size


cdef inline uint64_t recycling_key(const Context* context, int length) noexcept:
    return longer_key(first_key(RECYCLED), context, 0, length)


cdef inline void prefetch_recycled(Table table, const Context* context) noexcept:
    cdef int length
    for length in range(1, min(context.length, RECYCLED_LENGTHS) + 1):
        prefetch(table, recycling_key(context, length))


cdef inline Likeliest likeliest_in(const ts_line* logits) noexcept:
    cdef Likeliest found
    cdef int rank
    found.size = min(logits.size, FOLLOWERS)
    greatest(logits, found.size, found.tokens)
    cdef float best = ts_float_at(logits, found.tokens[0])
    for rank in range(found.size):
        found.chances[rank] = ts_float_at(logits, found.tokens[rank]) - best
        if not -INFINITY < found.chances[rank] <= 0:
            found.size = rank
            break
    softmax(found.chances, found.size)
    return found


cdef inline void blend(Slot* slot, const Likeliest* fresh) noexcept:
    """Adds a distribution to the slot's moving average, keeping only the likeliest tokens."""
    cdef int rank, at, amount, found
    cdef uint32_t least
    slot.visits = min(slot.visits + 1, MEMORY)
    cdef float share = <float>1 / slot.visits
    if slot.size == 0:
        slot.size = fresh.size
        for rank in range(fresh.size):
            slot.tokens[rank] = fresh.tokens[rank]
            slot.amounts[rank] = <int>(65535 * share * fresh.chances[rank])
        return
    for at in range(FOLLOWERS):
        slot.amounts[at] -= <int>(share * slot.amounts[at])
    for rank in range(fresh.size):
        amount, found, least = <int>(65535 * share * fresh.chances[rank]), 0, 0xFFFFFFFF
        for at in range(FOLLOWERS):  # These loops have no branch to guess wrong.
            found |= <int>(slot.tokens[at] == <uint32_t>fresh.tokens[rank]) << at
        found &= (1 << slot.size) - 1
        if found:
            at = trailing_zeros(found)
            amount = min(amount + slot.amounts[at], 65535)
        elif slot.size < FOLLOWERS:
            at = slot.size
            slot.size += 1
        else:
            for at in range(FOLLOWERS):
                least = min(least, <uint32_t>slot.amounts[at] * FOLLOWERS + at)
            at = least % FOLLOWERS
            if amount <= slot.amounts[at]:
                continue
        slot.tokens[at], slot.amounts[at] = fresh.tokens[rank], amount


cdef inline int recycle(
    Table table, const Context* context, const Likeliest* fresh, uint32_t request, bint accepted
) except -1:
    cdef Slot* slot
    cdef int length
    for length in range(1, min(context.length, RECYCLED_LENGTHS) + 1):
        slot = claim(table, recycling_key(context, length), request)
        # A rejected row is not part of the real text. So an accepted row replaces what rejected
        # rows have written, and rejected rows never change what an accepted row has written.
        if accepted or not slot.generated:
            if accepted and not slot.generated:
                slot.size = slot.visits = 0
            blend(slot, fresh)
            slot.generated = accepted
    return 0
