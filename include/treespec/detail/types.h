/* Strided arrays of any element type, read the same way by host code and kernels.
 * Everything under detail/ is private. treespec.h includes this file, so it must be strict C99 and
 * C++11, which has no hexadecimal floats. */
#ifndef TREESPEC_TYPES_H
#define TREESPEC_TYPES_H

#ifdef __CUDACC_RTC__ /* NVRTC has no C library. */
typedef signed char int8_t;
typedef short int16_t;
typedef int int32_t;
typedef long long int64_t;
typedef unsigned char uint8_t;
typedef unsigned short uint16_t;
typedef unsigned int uint32_t;
typedef unsigned long long uint64_t;
#else
#include <stdbool.h>
#include <stdint.h>
#include <string.h>
#endif

#ifdef __CUDACC__
#define TS_INLINE static __device__ __forceinline__
#define TS_AT(type, address) (*(type *)(address))
#else
#define TS_INLINE static inline __attribute__((always_inline))
/* Host arrays need not be aligned. */
#define TS_UNALIGNED(type) typedef type __attribute__((aligned(1), may_alias)) ts_unaligned_##type;
TS_UNALIGNED(int8_t) TS_UNALIGNED(int16_t) TS_UNALIGNED(int32_t) TS_UNALIGNED(int64_t)
TS_UNALIGNED(uint8_t) TS_UNALIGNED(uint16_t) TS_UNALIGNED(uint32_t) TS_UNALIGNED(uint64_t)
TS_UNALIGNED(float) TS_UNALIGNED(double)
#define TS_AT(type, address) (*(ts_unaligned_##type *)(address))
#endif

#define TS_MAX_DIMS 8
#define TS_MAX_TOKEN 0xFFFFFFFFll

enum {
    TS_INT8, TS_INT16, TS_INT32, TS_INT64, TS_UINT8, TS_UINT16, TS_UINT32, TS_UINT64,
    TS_FLOAT16, TS_BFLOAT16, TS_FLOAT32, TS_FLOAT64, TS_BOOL, TS_OTHER
};

/* An array indexed by [request, i, j]. Strides are in bytes, and 0 on an axis that it lacks. */
typedef struct {
    char *data; /* null for an optional argument that was left out */
    int64_t strides[3];
    int64_t dtype;
} ts_array;

/* One row of logits or probabilities. */
typedef struct {
    const char *data;
    int64_t stride, size, dtype;
} ts_line;

/* A per-request value: an array, or one number for all when `data` is null. */
typedef struct {
    const char *data;
    int64_t stride, dtype;
    int64_t integer;
    double real;
} ts_value;

/* The fields of a Tree and of an Accepted. Each is contiguous and [requests, width], except that
 * `sizes` and `counts` are [requests]. */
typedef struct {
    int64_t *tokens, *parents, *depths, *sizes;
    int64_t requests, width;
} ts_tree;

typedef struct {
    int64_t *rows, *tokens, *counts;
    int64_t requests, width;
} ts_accepted;

TS_INLINE int64_t ts_min(int64_t a, int64_t b) { return a < b ? a : b; }
TS_INLINE int64_t ts_max(int64_t a, int64_t b) { return a > b ? a : b; }
TS_INLINE int64_t ts_ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
/* Addition that wraps around: unchecked values may overflow, and signed overflow is undefined. */
TS_INLINE int64_t ts_add(int64_t a, int64_t b) { return (int64_t)((uint64_t)a + (uint64_t)b); }
/* Whether 0 <= index < size. */
TS_INLINE bool ts_in_range(int64_t index, int64_t size) { return (uint64_t)index < (uint64_t)size; }

#define TS_BIT_CAST(name, to, from) \
    TS_INLINE to name(from value) { to cast; memcpy(&cast, &value, sizeof cast); return cast; }
TS_BIT_CAST(ts_float_bits, uint32_t, float)
TS_BIT_CAST(ts_bits_float, float, uint32_t)
TS_BIT_CAST(ts_double_bits, uint64_t, double)

/* |value| or `limit`, whichever is less; NaN gives `limit`. */
TS_INLINE float ts_capped(float value, float limit) {
    uint32_t magnitude = ts_float_bits(value) & 0x7FFFFFFFu, cap = ts_float_bits(limit);
    return ts_bits_float(magnitude < cap ? magnitude : cap);
}

/* Rounds a value in [0, 2^52) to the nearest integer. Adding 2^52 leaves that integer in the low
 * bits, and vectorises on every instruction set. */
TS_INLINE uint64_t ts_round(double value) {
    const double shift = (double)(1ll << 52);
    return ts_double_bits(value + shift) - ts_double_bits(shift);
}

TS_INLINE float ts_widen_float16(uint16_t bits) {
    uint32_t magnitude = bits & 0x7FFFu;
    /* Subnormals go through an integer, so that flush-to-zero cannot touch them. */
    uint32_t small = ts_float_bits((float)(int32_t)magnitude * (1.0f / (1 << 24)));
    uint32_t normal = (magnitude << 13) + (magnitude >= 0x7C00u ? 0x70000000u : 0x38000000u);
    return ts_bits_float((magnitude < 0x400u ? small : normal) | (uint32_t)(bits & 0x8000u) << 16);
}

TS_INLINE int64_t ts_load_int(const char *address, int64_t dtype) {
    if (dtype == TS_INT64 || dtype == TS_UINT64) return TS_AT(int64_t, address);
    if (dtype == TS_INT32) return TS_AT(int32_t, address);
    if (dtype == TS_UINT32) return TS_AT(uint32_t, address);
    if (dtype == TS_INT16) return TS_AT(int16_t, address);
    if (dtype == TS_UINT16) return TS_AT(uint16_t, address);
    return dtype == TS_INT8 ? TS_AT(int8_t, address) : TS_AT(uint8_t, address);
}

TS_INLINE void ts_store_int(char *address, int64_t dtype, int64_t value) {
    if (dtype == TS_INT64) TS_AT(int64_t, address) = value;
    else if (dtype == TS_INT32 || dtype == TS_UINT32) TS_AT(uint32_t, address) = (uint32_t)value;
    else if (dtype == TS_UINT16) TS_AT(uint16_t, address) = (uint16_t)value;
    else TS_AT(uint8_t, address) = (uint8_t)value;
}

TS_INLINE float ts_load_float(const char *address, int64_t dtype) {
    if (dtype == TS_FLOAT32) return TS_AT(float, address);
    if (dtype == TS_BFLOAT16) return ts_bits_float((uint32_t)TS_AT(uint16_t, address) << 16);
    if (dtype == TS_FLOAT16) return ts_widen_float16(TS_AT(uint16_t, address));
    /* Kernels flush a subnormal result to zero, so the host does too. */
    double wide = TS_AT(double, address);
    const double smallest = 1.0 / (double)(1ull << 63) / (double)(1ull << 63); /* 2^-126 */
    return wide < smallest && wide > -smallest ? 0.0f : (float)wide;
}

TS_INLINE double ts_load_real(const char *address, int64_t dtype) {
    if (dtype == TS_FLOAT64) return TS_AT(double, address);
    if (dtype >= TS_FLOAT16 && dtype <= TS_FLOAT32) return ts_load_float(address, dtype);
    return (double)ts_load_int(address, dtype);
}

TS_INLINE char *ts_address(const ts_array *array, int64_t request, int64_t i, int64_t j) {
    return array->data + request * array->strides[0] + i * array->strides[1] +
           j * array->strides[2];
}

TS_INLINE int64_t ts_get(const ts_array *array, int64_t request, int64_t i, int64_t j) {
    return ts_load_int(ts_address(array, request, i, j), array->dtype);
}

TS_INLINE void ts_set(const ts_array *array, int64_t request, int64_t i, int64_t j, int64_t value) {
    ts_store_int(ts_address(array, request, i, j), array->dtype, value);
}

/* ts_set for an array that is known to be int64. */
TS_INLINE void ts_set_int64(const ts_array *array, int64_t request, int64_t i, int64_t j,
                            int64_t value) {
    TS_AT(int64_t, ts_address(array, request, i, j)) = value;
}

TS_INLINE ts_line ts_line_at(const ts_array *array, int64_t request, int64_t row, int64_t size) {
    ts_line line = {ts_address(array, request, row, 0), array->strides[2], size, array->dtype};
    return line;
}

TS_INLINE float ts_float_at(const ts_line *line, int64_t index) {
    return ts_load_float(line->data + index * line->stride, line->dtype);
}

TS_INLINE int64_t ts_integer(const ts_value *value, int64_t request) {
    return value->data ? ts_load_int(value->data + request * value->stride, value->dtype)
                       : value->integer;
}

TS_INLINE double ts_real(const ts_value *value, int64_t request) {
    return value->data ? ts_load_real(value->data + request * value->stride, value->dtype)
                       : value->real;
}

/* Order keys: these map a float's bits to an integer that compares as the float does in NumPy's
 * argmax. -0 equals 0, and NaN is greatest. */
#define TS_ORDER_KEY(name, type, magnitude_mask, infinity)           \
    TS_INLINE type name(type bits) {                                 \
        type magnitude = (type)(bits & magnitude_mask);              \
        type key = bits < 0 ? (type)-magnitude : magnitude;          \
        return magnitude > infinity ? (type)magnitude_mask : key;    \
    }
TS_ORDER_KEY(ts_key_float16, int16_t, 0x7FFF, 0x7C00)
TS_ORDER_KEY(ts_key_bfloat16, int16_t, 0x7FFF, 0x7F80)
TS_ORDER_KEY(ts_key_float32, int32_t, 0x7FFFFFFF, 0x7F800000)
TS_ORDER_KEY(ts_key_float64, int64_t, 0x7FFFFFFFFFFFFFFFll, 0x7FF0000000000000ll)

TS_INLINE int64_t ts_load_key(const char *address, int64_t dtype) {
    if (dtype == TS_FLOAT32) return ts_key_float32(TS_AT(int32_t, address));
    if (dtype == TS_BFLOAT16) return ts_key_bfloat16(TS_AT(int16_t, address));
    if (dtype == TS_FLOAT16) return ts_key_float16(TS_AT(int16_t, address));
    return ts_key_float64(TS_AT(int64_t, address));
}

#endif
