"""The C API's functions as they are, so that Python can compare them with its own."""

from libc.stdint cimport int32_t, int64_t, uint8_t, uint32_t, uintptr_t

from treespec cimport capi

MASK_TYPES = {
    "bool": capi.TREESPEC_MASK_BOOL,
    "float16": capi.TREESPEC_MASK_FLOAT16,
    "bfloat16": capi.TREESPEC_MASK_BFLOAT16,
    "float32": capi.TREESPEC_MASK_FLOAT32,
    "float64": capi.TREESPEC_MASK_FLOAT64,
}
OK, BAD_SIZE, BAD_TOKEN = capi.TREESPEC_OK, capi.TREESPEC_BAD_SIZE, capi.TREESPEC_BAD_TOKEN


cdef int64_t* at(array) except? NULL:
    return <int64_t*><uintptr_t>(0 if array is None else array.ctypes.data)


def beam_scratch(count):
    return capi.TREESPEC_BEAM_SCRATCH(count)


def prefix_tree(beams, count, length, scratch, out):
    return capi.treespec_prefix_tree(at(beams), count, length, <int32_t*>at(scratch), at(out))


def pack_beams(beams, lengths, count, length, root, width, scratch, fields, beam_rows, size):
    return capi.treespec_pack_beams(
        at(beams), at(lengths), count, length, root, width, <int32_t*>at(scratch),
        at(fields[0]), at(fields[1]), at(fields[2]), at(beam_rows), at(size))


def bit_mask(parents, width, words):
    return capi.treespec_bit_mask(at(parents), width, <uint32_t*>at(words))


def attention_mask(parents, depths, width, past, length, padding, window, kind, mask):
    return capi.treespec_attention_mask(
        at(parents), at(depths), width, past, length, <uint8_t*>at(padding), window, kind, at(mask))
