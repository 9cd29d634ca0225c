/* Helpers that the kernels share: conversion of lines to and from float32, exp, and a small matrix
 * product. */

INLINE char *line_at(ts_array array, int64_t first, int64_t second, int64_t third) {
    return array.data + first * array.strides[0] + second * array.strides[1] +
           third * array.strides[2];
}

INLINE Floats load(const void *source) {
    Floats values;
    memcpy(&values, source, sizeof values);
    return values;
}

INLINE void store(void *target, Floats values) { memcpy(target, &values, sizeof values); }

INLINE Floats load_as_floats(const char *source, int64_t dtype) {
    Halves bits;
    if (dtype == TS_FLOAT32) return load(source);
    memcpy(&bits, source, sizeof bits);
    return dtype == TS_FLOAT16 ? from_float16(bits) : (Floats)(zero_extend(bits) << 16);
}

/* Rounds to the nearest, and ties to even. */
INLINE void store_as(char *target, Floats values, int64_t dtype) {
    Halves bits;
    if (dtype == TS_FLOAT32) {
        store(target, values);
        return;
    }
    if (dtype == TS_FLOAT16) {
        bits = to_float16(values);
    } else {
        const Words exact = (Words)values, rounded = exact + 0x7FFF + (exact >> 16 & 1);
        const Words kept = (Words)CHOOSE(values == values, rounded, exact | 0x400000);
        bits = __builtin_convertvector(kept >> 16, Halves);
    }
    memcpy(target, &bits, sizeof bits);
}

/* Converts `count` elements to float32, and pads `target` with zeros to a whole number of
 * vectors. */
INLINE void widen(float *target, const char *source, int64_t count, int64_t dtype) {
    const int64_t bytes = bytes_of(dtype);
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        store(target + at, load_as_floats(source + at * bytes, dtype));
    if (at == count) return;
    char tail[4 * LANES] = {0};
    memcpy(tail, source + at * bytes, (count - at) * bytes);
    store(target + at, load_as_floats(tail, dtype));
}

/* Converts `count` floats to `dtype`. `source` must be readable up to a whole number of vectors. */
INLINE void narrow(char *target, const float *source, int64_t count, int64_t dtype) {
    const int64_t bytes = bytes_of(dtype);
    int64_t at = 0;
    for (; at + LANES <= count; at += LANES)
        store_as(target + at * bytes, load(source + at), dtype);
    if (at == count) return;
    char tail[4 * LANES];
    store_as(tail, load(source + at), dtype);
    memcpy(target + at * bytes, tail, (count - at) * bytes);
}

/* Writes the transpose of 8 by 8 words of 32 bits. The source's `stride` is in bytes. */
INLINE void transpose(float *target, int64_t target_stride, const char *source, int64_t stride) {
    UNROLLED for (int half = 0; half < 8; half += 4) {
        const char *from = source + 4 * half;
        __m256 lines[4];
        UNROLLED for (int at = 0; at < 4; at++)
            lines[at] = _mm256_set_m128(_mm_loadu_ps((const void *)(from + (at + 4) * stride)),
                                        _mm_loadu_ps((const void *)(from + at * stride)));
        const __m256 pairs[] = {
            _mm256_unpacklo_ps(lines[0], lines[1]), _mm256_unpacklo_ps(lines[2], lines[3]),
            _mm256_unpackhi_ps(lines[0], lines[1]), _mm256_unpackhi_ps(lines[2], lines[3])};
        UNROLLED for (int at = 0; at < 4; at += 2) {
            float *line = target + (half + at) * target_stride;
            _mm256_storeu_ps(line, _mm256_shuffle_ps(pairs[at], pairs[at + 1], 0x44));
            _mm256_storeu_ps(line + target_stride,
                             _mm256_shuffle_ps(pairs[at], pairs[at + 1], 0xEE));
        }
    }
}

/* Converts the first or the second element in each word. A word of float32 has only a first. */
INLINE Floats element_of(Words words, int which, int64_t dtype) {
    if (dtype == TS_FLOAT32) return (Floats)words;
    if (dtype == TS_BFLOAT16) return (Floats)(which ? upper_halves(words) : words << 16);
    return from_float16(__builtin_convertvector(words >> 16 * which, Halves));
}

#define ROUNDER 0x1.8p23f /* Adding this leaves an integer in the low bits. */

/* exp(x) for x <= 0, accurate to about one unit in the last place. It returns zero below -87, and
 * NaN for NaN. */
INLINE Floats exp_of_negative(Floats x) {
    const Floats shifted = fmadd(x, splat(0x1.715476p0f), splat(ROUNDER));
    const Floats power = shifted - ROUNDER;
    const Floats rest =
        fmadd(power, splat(-0x1.7f7d1cp-20f), fmadd(power, splat(-0x1.62e4p-1f), x));
    static const float series[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f};
    Floats sum = splat(1.f / 5040);
    UNROLLED for (int term = 0; term < 7; term++) sum = fmadd(sum, rest, splat(series[term]));
    const Floats scale = (Floats)(((Words)shifted + 127) << 23);
    return CHOOSE(x < -87.f, splat(0), sum * scale);
}

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

/* A matrix of float32, with its strides in elements. */
typedef struct {
    float *data;
    int64_t row, column;
} Matrix;

#define STRIP (2 * LANES)
#define STRIP_ROWS 6

/* Computes c = a b, or c += a b if `adds`, for `rows` rows and `vectors` vectors of columns. The
 * rows of b and c are contiguous. Each sum adds its terms in order. The first three arguments must
 * be compile-time constants, so that the sums stay in registers. */
INLINE void multiply_strip(
    int rows, int vectors, bool adds, Matrix a, Matrix b, Matrix c, int64_t depth) {
    Floats sums[2 * STRIP_ROWS][2], line[2];
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            sums[r][v] = adds ? load(c.data + r * c.row + v * LANES) : splat(0);
    for (int64_t k = 0; k < depth; k++) {
        UNROLLED for (int v = 0; v < vectors; v++) line[v] = load(b.data + k * b.row + v * LANES);
        UNROLLED for (int r = 0; r < rows; r++) {
            const Floats factor = splat(a.data[r * a.row + k * a.column]);
            UNROLLED for (int v = 0; v < vectors; v++)
                sums[r][v] = add_product(sums[r][v], factor, line[v]);
        }
    }
    UNROLLED for (int r = 0; r < rows; r++)
        UNROLLED for (int v = 0; v < vectors; v++)
            store(c.data + r * c.row + v * LANES, sums[r][v]);
}

/* Computes c += a b. `columns` must be a multiple of STRIP. */
TARGET static void accumulate(
    Matrix a, Matrix b, Matrix c, int64_t rows, int64_t depth, int64_t columns) {
    const int64_t tiles = ceil_div(rows, STRIP_ROWS);
    for (int64_t tile = 0, row = 0, count; tile < tiles; tile++, row += count) {
        const Matrix factors = {a.data + row * a.row, a.row, a.column};
        count = ceil_div(rows - row, tiles - tile);
        for (int64_t column = 0; column < columns; column += STRIP) {
            const Matrix lines = {b.data + column, b.row, 1};
            const Matrix sums = {c.data + row * c.row + column, c.row, 1};
#define CASE(n) case n: multiply_strip(n, 2, true, factors, lines, sums, depth); break;
            switch (count) { CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6) }
#undef CASE
        }
    }
}
