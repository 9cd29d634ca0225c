// Positions, slots and attention masks.
#include "rows.cuh"

// One thread per row.
TS_KERNEL(position_ids, ts_rows_job, 256) {
    int64_t at = grid_thread(), request = at / job.tree.width;
    if (request < job.tree.requests)
        ts_set_int64(&job.out, request, at % job.tree.width, 0,
               ts_add(ts_integer(&job.position, request), job.tree.depths[at]));
}

// One thread per row.
TS_KERNEL(paged_slots, ts_slots_job, 256) {
    const int64_t request = grid_thread() / job.tree.width, row = grid_thread() % job.tree.width;
    if (request >= job.tree.requests) return;
    const int64_t past = ts_integer(&job.past, request), token = ts_add(past, row);
    const bool is_listed = past >= 0 && token >= 0 && token / job.page_size < job.pages;
    const int64_t page = is_listed ? ts_get(&job.table, request, token / job.page_size, 0) : -1;
    ts_set_int64(&job.out, request, row, 0,
                 ts_in_range(page, TS_MAX_PAGE + 1) ? page * job.page_size + token % job.page_size
                                                 : -1);
}

// One warp per row. The warp walks up the row's ancestors once. It builds the mask 32 words at a
// time, from the last to the first, with one word in each lane.
TS_KERNEL(bit_mask, ts_rows_job, 256) {
    const int64_t at = grid_thread() / 32, request = at / job.tree.width, row = at % job.tree.width;
    if (request >= job.tree.requests) return;
    const Rows tree(job.tree, request);
    const int64_t words = ts_ceil_div(tree.width, 32);
    for (int64_t first = (words - 1) / 32 * 32, seen = row; first >= 0; first -= 32) {
        int64_t word = first + lane();
        uint32_t bits = 0;
        for (; seen >= first * 32; seen = tree.parent_of(seen))
            bits |= (uint32_t)(seen / 32 == word) << seen % 32;
        if (word < words) ts_set(&job.out, request, row, word, bits);
    }
}

// Returns the slot at which the last `count` unpadded keys of the cache begin, or 0 if there are
// fewer.
TS_INLINE int64_t first_in_window(const ts_mask_job &job, int64_t request, int64_t past,
                                  int64_t count) {
    if (count <= 0 || count >= past) return count <= 0 ? past : 0;
    if (!job.padding.data) return past - count;
    for (int64_t end = ts_min(past, job.padding_columns); end > 0; end -= blockDim.x) {
        int64_t slot = end - 1 - threadIdx.x;
        bool visible = slot >= 0 && ts_slot_visible(&job, request, slot);
        RunningSum later = block_scan(visible);
        if (later.total >= count)
            return block_reduce(visible && later.before == count - 1 ? slot : 0, Max());
        count -= later.total;
    }
    return 0;
}

// A block first writes its tile of one mask row with all of the tree's rows hidden. One thread then
// marks the row itself and its ancestors as visible.
template <typename Item> TS_INLINE void write_tile(const ts_mask_job &job) {
    constexpr int SIZE = Vector<Item>::SIZE;
    const int64_t tile = blockIdx.x % job.tiles, at = blockIdx.x / job.tiles;
    const int64_t request = at / job.tree.width, row = at % job.tree.width;
    const Rows tree(job.tree, request);
    const int64_t past = ts_integer(&job.past, request);
    const int64_t depth = ts_max(0, tree.depths[row]);
    const int64_t first = first_in_window(job, request, past, job.window - 1 - depth);
    const Item visible = (Item)job.visible, hidden = (Item)job.hidden;
    auto item = [&](int64_t column) { return (Item *)ts_address(&job.out, request, row, column); };
    auto value = [&](int64_t slot) {
        return slot >= first && slot < past && ts_slot_visible(&job, request, slot) ? visible
                                                                                    : hidden;
    };

    // Tiles start on a 16-byte boundary, so the first tile may start before column 0.
    const bool dense = job.out.strides[2] == sizeof(Item);
    const int64_t head = items_to_vector((char *)item(0), sizeof(Item));
    const int64_t tile_columns = SIZE * ts_ceil_div(job.columns + SIZE, SIZE * job.tiles);
    const int64_t start = (head ? head - SIZE : 0) + tile * tile_columns;
    const int64_t end = ts_min(start + tile_columns, job.columns);
    const int64_t step = blockDim.x * SIZE, last_visible = ts_max(0, ts_min(past, end)) - SIZE;
    for (int64_t column = start + threadIdx.x * SIZE; column < end; column += step) {
        // Most of a long row is visible. Only a loop with nothing but stores keeps up with memory.
        if (dense && !job.padding.data && column >= ts_max(first, 0) && column <= last_visible) {
            Vector<Item> vector, *target = (Vector<Item> *)item(column);
#pragma unroll
            for (int i = 0; i < SIZE; i++) vector.items[i] = visible;
            for (; column <= last_visible; column += step, target += blockDim.x) *target = vector;
            if (column >= end) break;
        }
        const int64_t next = column + SIZE;
        if (!dense || column < 0 || next > end) {
            for (int64_t slot = ts_max(column, 0); slot < ts_min(next, end); slot++)
                *item(slot) = value(slot);
            continue;
        }
        Vector<Item> vector;
        if (next <= first || column >= past) {
#pragma unroll
            for (int i = 0; i < SIZE; i++) vector.items[i] = hidden;
        } else {
#pragma unroll
            for (int i = 0; i < SIZE; i++) vector.items[i] = value(column + i);
        }
        *(Vector<Item> *)item(column) = vector;
    }
    __syncthreads();
    if (threadIdx.x || !ts_in_range(past, end)) return;
    for (int64_t seen = row, back = 0; seen >= 0 && past + seen >= start && back < job.window;
         seen = tree.parent_of(seen), back++)
        if (past + seen < end) *item(past + seen) = visible;
}

TS_KERNEL(attention_mask, ts_mask_job, 256) {
    if (job.itemsize == 1) write_tile<uint8_t>(job);
    else if (job.itemsize == 2) write_tile<uint16_t>(job);
    else if (job.itemsize == 4) write_tile<uint32_t>(job);
    else write_tile<uint64_t>(job);
}
