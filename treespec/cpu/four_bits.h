/* Weights in 4 bits: how they are packed, and their product with inputs in 8 bits. `kernels.h` has
 * the layout. A vector's lanes are columns throughout, so no lanes are ever added. */

#define TOP_LEVEL 15
#define ZERO_BITS 63u            /* of a code */
#define CODE_SHIFT 12            /* takes a code to its place in the bits of its step */
#define LEAST_STEP (103u << 23)  /* the bits of 2^-24 */
#define BLOCK_LEAD 1152          /* how far ahead a stream of blocks is prefetched, in bytes */

/* One row's inputs for a block. Each is `step` times its level. */
typedef struct __attribute__((may_alias)) {
    uint32_t levels[TS_GROUP / 4]; /* signed bytes */
    float step, sum;
} Group;

INLINE Floats as_floats(Words values) { return __builtin_convertvector((Integers)values, Floats); }
INLINE Floats step_of(Words codes) { return (Floats)((codes << CODE_SHIFT) + LEAST_STEP); }
INLINE Floats zero_of(Words codes) { return as_floats(codes & ZERO_BITS) * 0.25f; }

/* Converts a group of which `count` elements exist, and pads it with zeros. */
INLINE void widen_group(float *target, const char *source, int64_t count, int64_t dtype) {
    if (count >= TS_GROUP) widen(target, source, TS_GROUP, dtype);
    else widen(memset(target, 0, 4 * TS_GROUP), source, count, dtype);
}

TARGET static void lay_out_in_bytes(float *target, const char *source, const ts_product_job *job) {
    const int64_t dtype = job->inputs.dtype;
    Group *group = (Group *)target;
    for (int64_t at = 0; at < job->depth; at += TS_GROUP, group++) {
        float values[TS_GROUP];
        widen_group(values, source + at * bytes_of(dtype), job->depth - at, dtype);
        __m256 parts[4], top = _mm256_set1_ps(1e-20f);
        UNROLLED for (int part = 0; part < 4; part++) {
            parts[part] = _mm256_loadu_ps(values + 8 * part);
            top = _mm256_max_ps(top, _mm256_max_ps(parts[part], -parts[part]));
        }
        top = _mm256_max_ps(top, _mm256_permute2f128_ps(top, top, 1));
        top = _mm256_max_ps(top, _mm256_permute_ps(top, 0x4E));
        top = _mm256_max_ps(top, _mm256_permute_ps(top, 0xB1));
        __m256i levels[4];
        UNROLLED for (int part = 0; part < 4; part++)
            levels[part] = _mm256_cvtps_epi32(parts[part] * (127 / top));
        /* Packing works within each half of a vector, which the permutation undoes. */
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(levels[0], levels[1]),
                                                 _mm256_packs_epi32(levels[2], levels[3]));
        const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
        _mm256_storeu_si256((__m256i *)group->levels, _mm256_permutevar8x32_epi32(bytes, order));
        /* This instruction adds unsigned bytes, so each is first raised by 128. */
        const __m256i sums = _mm256_sad_epu8(bytes ^ _mm256_set1_epi8(-128), (__m256i){0});
        group->step = top[0] / 127;
        group->sum = group->step * (sums[0] + sums[1] + sums[2] + sums[3] - 128 * TS_GROUP);
    }
}

/* Adds a block's products to the totals. The weights are unpacked once for all the rows. */
INLINE void multiply_block(
    const ts_block *block, const float *inputs, int64_t line, int64_t rows, Matrix totals) {
    UNROLLED for (int first = 0; first < TS_PANEL; first += LANES) {
        Words levels[TS_GROUP / 4];
        UNROLLED for (int at = 0; at < TS_GROUP / 8; at++) {
            const Words both = (Words)load(&block->levels[at][first]);
            levels[2 * at] = both & 0x0F0F0F0F, levels[2 * at + 1] = both >> 4 & 0x0F0F0F0F;
        }
        Halves halves;
        memcpy(&halves, &block->codes[first], sizeof halves);
        const Floats step = step_of(zero_extend(halves)), lowest = -zero_of(zero_extend(halves));
        for (int64_t row = 0; row < rows; row++) {
            const Group *group = (const Group *)(inputs + row * line);
            float *total = totals.data + row * totals.row + first;
            Words dots = {0};
            UNROLLED for (int at = 0; at < TS_GROUP / 4; at++)
                dots = add_dots(dots, levels[at], group->levels[at] + (Words){0});
            const Floats sum =
                fmadd(as_floats(whole_dots(dots)), splat(group->step), lowest * group->sum);
            store(total, fmadd(sum, step, load(total)));
        }
    }
}

/* Like the dense product with few rows, it reads several streams that lie far apart. */
TARGET static void multiply_four_bits(const Product *given, int64_t low, int64_t high, Matrix totals) {
    const Product job = *given;
    const int64_t spacing = stream_spacing(high - low, TS_PANEL);
    const int64_t groups = ceil_div(job.depth, TS_GROUP);
    for (int64_t first = low; first < low + spacing; first += TS_PANEL) {
        for (int64_t at = 0; at < groups; at++) {
            const float *inputs = job.inputs + at * (sizeof(Group) / 4);
            for (int64_t column = first; column < high; column += spacing) {
                const ts_block *block = (const ts_block *)(job.weights + column * job.stride) + at;
                prefetch_line((uintptr_t)block + BLOCK_LEAD, sizeof(ts_block));
                multiply_block(block, inputs, job.line, job.rows,
                               (Matrix){totals.data + column - low, totals.row, 1});
            }
        }
    }
}

/* Writes the transpose of 8 by 8 floats. The strides are in elements. */
INLINE void transpose(float *target, int64_t target_stride, const float *source, int64_t stride) {
    UNROLLED for (int half = 0; half < 8; half += 4) {
        __m256 lines[4];
        UNROLLED for (int at = 0; at < 4; at++)
            lines[at] = _mm256_set_m128(_mm_loadu_ps(source + (at + 4) * stride + half),
                                        _mm_loadu_ps(source + at * stride + half));
        const __m256 pairs[] = {
            _mm256_unpacklo_ps(lines[0], lines[1]), _mm256_unpacklo_ps(lines[2], lines[3]),
            _mm256_unpackhi_ps(lines[0], lines[1]), _mm256_unpackhi_ps(lines[2], lines[3])};
        UNROLLED for (int at = 0; at < 4; at += 2) {
            float *line = target + (half + at) * target_stride;
            _mm256_storeu_ps(line, _mm256_shuffle_ps(pairs[at], pairs[at + 1], 0x44));
            _mm256_storeu_ps(line + target_stride, _mm256_shuffle_ps(pairs[at], pairs[at + 1], 0xEE));
        }
    }
}

/* A NaN becomes `low`. */
INLINE Floats clamped(Floats x, float low, float high) {
    return minimum(maximum(x, splat(low)), splat(high));
}

/* The code whose levels lie nearest to `step` apart, with `middle` halfway between their ends. */
INLINE Words code_for(Floats step, Floats middle) {
    step = clamped(step, 0x1.1p-24f, 0x1.ep7f);
    const Floats quarters = clamped(2 * TOP_LEVEL - 4 * middle / step, 0, ZERO_BITS);
    const Words zero = (Words)(quarters + ROUNDER) & ZERO_BITS;
    const Words exact = ((Words)step - LEAST_STEP) >> CODE_SHIFT;
    return ((exact - zero + ZERO_BITS / 2) & ~ZERO_BITS) | zero;
}

/* Packs LANES columns of a block, from `first` on. `weights` is [TS_GROUP][TS_PANEL]. */
INLINE void pack_lanes(ts_block *block, int first, const float *weights) {
    Floats low = splat(0), high = splat(0);
    UNROLLED for (int at = 0; at < TS_GROUP; at++) {
        const Floats weight = load(weights + at * TS_PANEL + first);
        low = minimum(weight, low), high = maximum(weight, high);
    }
    const Words codes = code_for((high - low) * (0.97f / TOP_LEVEL), (high + low) / 2);
    const Floats inverse = 1 / step_of(codes), zero = zero_of(codes);
    for (int word = 0; word < TS_GROUP / 8; word++) {
        Words both = {0};
        UNROLLED for (int at = 0; at < 8; at++) {
            const Floats weight = load(weights + (8 * word + at) * TS_PANEL + first);
            const Floats level = clamped(fmadd(weight, inverse, zero), 0, TOP_LEVEL);
            both |= ((Words)(level + ROUNDER) & TOP_LEVEL) << (at % 4 * 8 + at / 4 * 4);
        }
        store(&block->levels[word][first], (Floats)both);
    }
    const Halves halves = __builtin_convertvector(codes, Halves);
    memcpy(&block->codes[first], &halves, sizeof halves);
}

TARGET static void pack_panel(const void *given, int64_t index, void *scratch) {
    const ts_packing_job *job = given;
    const int64_t panels = ceil_div(job->columns, TS_PANEL), first = index % panels * TS_PANEL;
    const int64_t columns = MIN(TS_PANEL, job->columns - first), dtype = job->weights.dtype;
    ts_block *block = job->blocks + index * ceil_div(job->depth, TS_GROUP);
    _Alignas(CACHE_LINE) float lines[TS_PANEL * TS_GROUP] = {0}, turned[TS_GROUP * TS_PANEL];
    for (int64_t at = 0; at < job->depth; at += TS_GROUP, block++) {
        for (int64_t column = 0; column < columns; column++) {
            const char *source =
                line_at(job->weights, index / panels, first + column, 0) + at * bytes_of(dtype);
            prefetch_line((uintptr_t)source + 4 * CACHE_LINE, TS_GROUP * bytes_of(dtype));
            widen_group(lines + column * TS_GROUP, source, job->depth - at, dtype);
        }
        for (int column = 0; column < TS_PANEL; column += 8)
            for (int k = 0; k < TS_GROUP; k += 8)
                transpose(turned + k * TS_PANEL + column, TS_PANEL, lines + column * TS_GROUP + k,
                          TS_GROUP);
        for (int lane = 0; lane < TS_PANEL; lane += LANES) pack_lanes(block, lane, turned);
    }
}

INLINE double packing_work(const ts_packing_job *job) {
    return 8. * job->count * job->columns * job->depth;
}

TARGET static void pack(const void *given, Team *team) {
    const ts_packing_job *job = given;
    run_tasks(team, pack_panel, job, job->count * ceil_div(job->columns, TS_PANEL), 0,
              packing_work(job));
}
