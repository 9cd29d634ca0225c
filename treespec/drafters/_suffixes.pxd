# Suffix lookup drafts the tokens that followed earlier occurrences of the text's last few tokens.
# The table indexes suffixes of a few fixed lengths, so the cost of a read or a write does not grow
# with the text. Those lengths are numbered from 1 to ORDERS, and that number is a suffix's "order".

from libc.stdint cimport uint32_t, uint64_t

from treespec.drafters._context cimport SKIPPED_SUFFIX, SUFFIX, Context, first_key, longer_key
from treespec.drafters._table cimport FOLLOWERS, Slot, Table, claim, find, prefetch


cdef enum:
    ORDERS = 8


cdef inline int suffix_length(int order) noexcept:
    """The number of tokens in a suffix of this order. Order 0 stands for no match."""
    return b"\x00\x01\x02\x03\x04\x06\x09\x0e\x18"[order]


cdef inline uint64_t skipping_key(const Context* context) noexcept:
    """The key of the three tokens before the last one.

    Skipping the last token lets lookup resume copying a passage after one changed token.
    """
    return longer_key(first_key(SKIPPED_SUFFIX), context, 1, 4)


cdef inline void prefetch_suffixes(Table table, const Context* context, int orders) noexcept:
    cdef uint64_t key = first_key(SUFFIX)
    cdef int order
    for order in range(orders):
        if suffix_length(order + 1) <= context.length:
            key = longer_key(key, context, suffix_length(order), suffix_length(order + 1))
            prefetch(table, key)
    if context.length >= 4:
        prefetch(table, skipping_key(context))


cdef inline int find_suffixes(
    Table table, Table primed, const Context* context, const Slot** slots
) noexcept:
    """Sets ``slots[order]`` for each suffix that matches, and returns the highest such order.

    A suffix that `table` lacks is looked up in `primed`, if there is one.
    """
    cdef uint64_t key = first_key(SUFFIX)
    cdef int order = 0
    while order < ORDERS and suffix_length(order + 1) <= context.length:
        key = longer_key(key, context, suffix_length(order), suffix_length(order + 1))
        slots[order + 1] = find(table, key)
        if slots[order + 1] == NULL and primed is not None:
            slots[order + 1] = find(primed, key)
        if slots[order + 1] == NULL:
            break
        order += 1
    return order


cdef inline void count_follower(Slot* slot, uint32_t token, bint generated) noexcept:
    """Counts `token` and moves it to the front. A full slot drops its least recent follower."""
    cdef int at = 0, count = 1
    while at < slot.size and slot.tokens[at] != token:
        at += 1
    if at < slot.size:
        count = min(slot.amounts[at] + 1, 65535)
    elif slot.size < FOLLOWERS:
        slot.size += 1
    else:
        at -= 1
    # Move the bits of `slot.generated` in the same way as the followers.
    cdef unsigned int moved = (1u << at) - 1
    slot.generated = slot.generated & ~(2 * moved + 1) | (slot.generated & moved) << 1 | generated
    while at:
        slot.tokens[at], slot.amounts[at] = slot.tokens[at - 1], slot.amounts[at - 1]
        at -= 1
    slot.tokens[0], slot.amounts[0] = token, count


cdef inline int remember_follower(
    Table table, const Context* context, uint32_t token, uint32_t request, bint generated
) except -1:
    cdef uint64_t key = first_key(SUFFIX)
    cdef int order
    prefetch_suffixes(table, context, ORDERS)
    for order in range(1, ORDERS + 1):
        if suffix_length(order) <= context.length:
            key = longer_key(key, context, suffix_length(order - 1), suffix_length(order))
            count_follower(claim(table, key, request), token, generated)
    if context.length >= 4:
        count_follower(claim(table, skipping_key(context), request), token, generated)
    return 0
