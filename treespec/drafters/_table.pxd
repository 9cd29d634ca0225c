cimport cython
from libc.stdint cimport int64_t, uint8_t, uint16_t, uint32_t, uint64_t
from libc.string cimport memcpy


cdef extern from *:
    int trailing_zeros "__builtin_ctzll"(unsigned long long) nogil
    void fetch_line "__builtin_prefetch"(const void*) nogil


cdef enum:
    FOLLOWERS = 8
    PROBES = 8  # A key is stored within this many slots of the one that it hashes to.


# The tokens that have followed one context: its "followers". A slot is one cache line in size.
cdef struct Slot:
    uint64_t key  # the context's hash; 0 in an empty slot
    uint32_t tokens[FOLLOWERS]
    uint16_t amounts[FOLLOWERS]  # lookup: a count; recycling: a probability times 65535
    uint32_t request             # the number of the last request that wrote to the slot
    uint8_t size
    uint8_t visits               # recycling: how many distributions were averaged, up to a cap
    # Lookup: a bit for each follower, set if it was last seen in output and not in a prompt.
    # Recycling: 1 if the distribution comes from accepted rows.
    uint8_t generated


@cython.final
cdef class Table:
    cdef void* memory
    cdef Slot* slots
    cdef uint8_t* tags  # a byte of each slot's key, so that a search seldom reads a wrong slot
    cdef int64_t capacity, max_capacity, used

    cdef Slot* insert(self, uint64_t key) except NULL
    cdef Slot* place(self, uint64_t key) noexcept
    cdef int grow(self) except -1


cdef inline int64_t home_of(Table table, uint64_t key) noexcept:
    return (key >> 32) * table.capacity >> 32


cdef inline uint8_t tag_of(uint64_t key) noexcept:
    return key >> 24 | 128  # An empty slot's tag is 0.


cdef inline void prefetch(Table table, uint64_t key) noexcept:
    """Starts to load what `find` will most likely read. A step's keys are all over the table."""
    cdef int64_t home = home_of(table, key)
    fetch_line(table.tags + home)
    fetch_line(table.slots + home)


cdef inline Slot* find(Table table, uint64_t key) noexcept:
    """The key's slot, or NULL. It compares the tags of all `PROBES` slots as one word."""
    cdef int64_t home = home_of(table, key)
    cdef uint64_t tags, ones = 0x0101010101010101
    cdef Slot* slot
    memcpy(&tags, table.tags + home, PROBES)
    tags ^= ones * tag_of(key)
    tags = (tags - ones) & ~tags & ones << 7  # It marks each byte that is 0, and perhaps more.
    while tags:
        slot = table.slots + home + trailing_zeros(tags) // 8
        if slot.key == key:
            return slot
        tags &= tags - 1
    return NULL


cdef inline Slot* claim(Table table, uint64_t key, uint32_t request) except NULL:
    cdef Slot* slot = find(table, key)
    if slot == NULL:
        slot = table.insert(key)
    slot.request = request
    return slot
