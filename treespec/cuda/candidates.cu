// Trees from a drafter's candidates.
#include "rows.cuh"

// A thread a row.
TS_KERNEL(fill, ts_fill_job, 256) {
    const int64_t request = grid_thread() / job.out.width;
    if (request < job.out.requests) ts_fill_row(&job, request, grid_thread() % job.out.width);
}

// Ordered by cost, then by index. A cost of HIGHEST means none.
struct Choice {
    int64_t cost, index;
};

// The least of `count` choices that come after `previous`.
template <typename Cost> TS_INLINE Choice warp_next(int64_t count, Choice previous, Cost cost_of) {
    Choice own = {HIGHEST, HIGHEST};
    for (int64_t index = lane(); index < count; index += 32) {
        const int64_t cost = cost_of(index);
        const bool after = cost == previous.cost ? index > previous.index : cost > previous.cost;
        if (after && cost < own.cost) own = {cost, index};
    }
    const int64_t cost = warp_reduce(own.cost, Min());
    return {cost, warp_reduce(own.cost == cost ? own.index : HIGHEST, Min())};
}

struct Branch {
    int64_t cost;  // of the path to this row
    Choice child;  // its best unused candidate: that token's own cost, and its rank
};

// A warp a request. Each step takes the best unused child of any row.
TS_KERNEL(best_first, ts_best_first_job, 32) {
    const int64_t request = blockIdx.x;
    const Rows tree(job.out, request);
    Branch *branches = (Branch *)job.scratch + request * tree.width;
    const Choice start = {-1, 0};
    auto next_child = [&](int64_t depth, Choice previous) {
        auto cost_of = [&](int64_t rank) { return ts_cost(&job.logprobs, request, depth, rank); };
        return warp_next(ts_below(depth, job.lines) ? job.top_k : 0, previous, cost_of);
    };
    const Choice first = next_child(0, start);
    if (lane() == 0) {
        tree.set(0, ts_integer(&job.root, request), 0, 0);
        branches[0] = {0, first};
    }
    int64_t size = 1;
    for (; size < tree.width; size++) {
        __syncwarp();
        const Choice best = warp_next(size, start, [&](int64_t row) {
            const int64_t own = branches[row].child.cost;
            return own == HIGHEST ? HIGHEST : ts_add_cost(branches[row].cost, own);
        });
        if (best.cost == HIGHEST) break;
        const int64_t parent = best.index, depth = tree.depths[parent];
        const Choice taken = branches[parent].child;
        const Choice sibling = next_child(depth, taken), child = next_child(depth + 1, start);
        __syncwarp();
        if (lane() == 0) {
            tree.set(size, ts_get(&job.candidates, request, depth, taken.index), parent, depth + 1);
            branches[parent].child = sibling;
            branches[size] = {best.cost, child};
        }
    }
    tree.pad(size);
}

TS_INLINE int64_t warp_count_up_to(const int64_t *costs, int64_t count, int64_t limit) {
    int64_t found = 0;
    for (int64_t row = lane(); row - lane() < count; row += 32)
        found += __popc(__ballot_sync(ALL_LANES, row < count && costs[row] <= limit));
    return found;
}

// A warp a request. It bisects for the cost of the last row to keep, then packs the rows.
TS_KERNEL(prune, ts_prune_job, 32) {
    const int64_t request = blockIdx.x;
    const Rows source(job.tree, request), kept(job.out, request);
    int64_t *costs = job.scratch + request * source.width;  // later, each kept row's new row
    int64_t real = source.warp_find(1, [&](int64_t row) { return source.parent_of(row) < 0; });
    real = real < 0 ? source.width : real;

    int64_t limit = 0;
    for (int64_t row = lane(); row - lane() < real; row += 32) {
        const bool node = row > 0 && row < real;
        const int64_t own = node ? ts_cost(&job.logprobs, request, row, 0) : 0;
        const int64_t sum = warp_path_sum(row, node ? source.parent_of(row) : -1, own, costs);
        const int64_t cost = ts_min(sum, TS_MAX_COST);
        if (row < real) costs[row] = cost;
        limit = ts_max(limit, cost);
        __syncwarp();
    }
    const int64_t keep = 1 + ts_max(0, ts_min(ts_integer(&job.budget, request),
                                              ts_min(real, kept.width) - 1));
    limit = warp_reduce(limit, Max());
    for (int64_t low = 0; low < limit;) {
        const int64_t middle = low + (limit - low) / 2;
        if (warp_count_up_to(costs, real, middle) >= keep) limit = middle;
        else low = middle + 1;
    }

    int64_t size = 0, ties = keep - warp_count_up_to(costs, real, limit - 1);
    for (int64_t row = lane(); row - lane() < real; row += 32) {
        const int64_t cost = row < real ? costs[row] : HIGHEST;
        const unsigned tied = __ballot_sync(ALL_LANES, cost == limit);
        const bool stays = cost < limit || (cost == limit && __popc(tied & lanes_before()) < ties);
        const unsigned staying = __ballot_sync(ALL_LANES, stays);
        const int64_t place = size + __popc(staying & lanes_before());
        if (stays) costs[row] = place;
        __syncwarp();
        if (stays) {
            const int64_t parent = costs[ts_max(0, source.parent_of(row))];
            kept.set(place, source.tokens[row], parent, source.depths[row]);
            ts_set_int64(&job.rows, request, place, 0, row);
        }
        size += __popc(staying), ties -= __popc(tied);
    }
    for (int64_t row = size + lane(); row < kept.width; row += 32)
        ts_set_int64(&job.rows, request, row, 0, -1);
    kept.pad(size);
}
