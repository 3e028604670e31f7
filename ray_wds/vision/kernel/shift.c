// The padded random crop of small images, as a shift that leaves black behind, and a flip.

#include "common.h"

INLINE void copy_reversed(uint8_t *restrict to, const uint8_t *restrict from, int length) {
    int at = 0;
    for (uint64_t word; at + (int)sizeof word <= length; at += sizeof word) {
        memcpy(&word, from + length - at - sizeof word, sizeof word);
        word = __builtin_bswap64(word);
        memcpy(to + at, &word, sizeof word);
    }
    for (; at < length; at++) {
        to[at] = from[length - 1 - at];
    }
}

// `out` is black already.
INLINE void shift_plane(const uint8_t *plane, int height, int width, Shift shift, uint8_t *out) {
    int length = width - abs(shift.left);
    int margin = max(0, shift.flip ? shift.left : -shift.left);
    for (int y = max(0, -shift.top); y < height - max(0, shift.top); y++) {
        const uint8_t *from = plane + (size_t)(y + shift.top) * width + max(0, shift.left);
        uint8_t *to = out + (size_t)y * width + margin;
        if (shift.flip) {
            copy_reversed(to, from, length);
        } else {
            memcpy(to, from, length);
        }
    }
}

INLINE bool keeps_some(int shift, int side) { return -side < shift && shift < side; }

Status shift_images(const uint8_t *images, size_t size, int32_t height, int32_t width,
                    const Shift *shifts, size_t count, uint8_t *out, size_t out_size) {
    if (height <= 0 || width <= 0 || size != out_size) {
        return BAD_ARGUMENT;
    }
    size_t plane_size = (size_t)height * width, image_size = CHANNELS * plane_size;
    if (size % image_size || size / image_size != count) {
        return BAD_ARGUMENT;
    }
    memset(out, 0, out_size);
    for (size_t plane = 0; plane < CHANNELS * count; plane++) {
        Shift shift = shifts[plane / CHANNELS];
        size_t at = plane * plane_size;
        if (keeps_some(shift.top, height) && keeps_some(shift.left, width)) {
            shift_plane(images + at, height, width, shift, out + at);
        }
    }
    return OK;
}
