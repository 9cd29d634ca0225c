"""A hash table from contexts to their followers. When full, it evicts the oldest requests."""

cimport cython
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libc.stdlib cimport calloc, free
from libc.string cimport memcpy, memset

import numpy as np

# The NumPy dtype with the layout of `Slot`.
SLOT = np.dtype([
    ("key", "u8"), ("tokens", "u4", FOLLOWERS), ("amounts", "u2", FOLLOWERS), ("request", "u4"),
    ("size", "u1"), ("visits", "u1"), ("generated", "u1"), ("unused", "u1")])


cdef enum:
    FIRST_CAPACITY = 8192


@cython.final
cdef class Table:
    def __cinit__(self, int64_t max_bytes):
        # The full table gets two thirds of `max_bytes`. During the last doubling, the old slots
        # take the remaining third.
        self.max_capacity = max(
            1, min(max_bytes // 3 * 2 // <int64_t>(sizeof(Slot) + 1) - PROBES - 1, 1LL << 31))
        self.grow()

    def __dealloc__(self):
        free(self.memory)

    @property
    def nbytes(self):
        return bytes_for(self.capacity)

    def used_slots(self):
        """A copy of the occupied slots, as an array of dtype `SLOT`."""
        slots = np.frombuffer((<char*>self.slots)[:(self.capacity + PROBES) * sizeof(Slot)], SLOT)
        return slots[slots["key"] != 0]

    def fill(self, slots):
        """Inserts `slots` with request number 0. Where space runs out, earlier slots are kept."""
        cdef const uint8_t[::1] data = np.ascontiguousarray(slots, SLOT).view(np.uint8)
        cdef Slot slot
        cdef int64_t index
        # Grow first. Slots that come from another table are in hash order, so they would all
        # collide at one end of a table that is still small.
        while self.capacity < min(self.max_capacity, 2 * len(slots)):
            self.grow()
        for index in reversed(range(len(slots))):
            memcpy(&slot, &data[index * sizeof(Slot)], sizeof(Slot))
            slot.request, slot.size = 0, min(slot.size, FOLLOWERS)
            if slot.key:
                claim(self, slot.key, 0)[0] = slot

    cdef Slot* insert(self, uint64_t key) except NULL:
        if 2 * self.used > self.capacity and self.capacity < self.max_capacity:
            self.grow()
        cdef Slot* slot = self.place(key)
        self.used += slot.key == 0
        memset(slot, 0, sizeof(Slot))
        slot.key = key
        return slot

    cdef Slot* place(self, uint64_t key) noexcept:
        """Tags a slot for a new key: an empty one, or else the oldest request's, to evict."""
        cdef int64_t at, home = home_of(self, key), chosen = home + (key >> 1) % PROBES
        for at in range(home, home + PROBES):
            if self.tags[at] == 0:
                chosen = at
                break
        else:
            for at in range(home, home + PROBES):
                if self.slots[at].request < self.slots[chosen].request:
                    chosen = at
        self.tags[chosen] = tag_of(key)
        return self.slots + chosen

    cdef int grow(self) except -1:
        cdef int64_t index, old_count = self.capacity + PROBES if self.slots else 0
        cdef int64_t capacity = self.max_capacity
        while capacity // 2 > max(self.capacity, FIRST_CAPACITY):
            capacity //= 2
        cdef void* old_memory = self.memory
        cdef Slot* old = self.slots
        cdef void* memory = calloc(bytes_for(capacity), 1)
        if memory == NULL:
            raise MemoryError()
        self.memory, self.capacity = memory, capacity
        self.slots = <Slot*>(<char*>memory + -<size_t>memory % sizeof(Slot))
        self.tags = <uint8_t*>(self.slots + capacity + PROBES)
        for index in range(old_count):
            if old[index].key:
                self.place(old[index].key)[0] = old[index]
        free(old_memory)
        return 0


cdef int64_t bytes_for(int64_t capacity) noexcept:
    """One more slot's bytes let the slots start on a cache line."""
    return (capacity + PROBES + 1) * (sizeof(Slot) + 1)
