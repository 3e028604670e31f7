// What all stages share: small arithmetic, vectors, buffers that grow, and planes of pixels.

#pragma once

#include "kernel.h"

#include <immintrin.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define RARELY(condition) __builtin_expect(!!(condition), 0)
#define UNROLLED _Pragma("GCC unroll 8")
#define TRY(call)                                                                                  \
    do {                                                                                           \
        Status status_ = (call);                                                                   \
        if (status_ != OK) {                                                                       \
            return status_;                                                                        \
        }                                                                                          \
    } while (0)

typedef __m256i Vector;

enum {
    VECTOR_BYTES = 32,
    VECTOR_WORDS = 16, // a word has 16 bits
    CHANNELS = 3,
    IN_LANE_ORDER =
        0xD8, // puts the quarters of a vector in order, after a pack or before an unpack
    LOW_HALVES = 0x20,
    HIGH_HALVES = 0x31,
};

INLINE int min(int a, int b) { return a < b ? a : b; }
INLINE int max(int a, int b) { return a > b ? a : b; }
INLINE int divide_up(int a, int b) { return (a + b - 1) / b; }
INLINE int round_up(int a, int b) { return divide_up(a, b) * b; }

INLINE Vector load(const void *from) { return _mm256_loadu_si256((const __m256i_u *)from); }
INLINE void store(void *to, Vector value) { _mm256_storeu_si256((__m256i_u *)to, value); }
INLINE Vector words(int value) { return _mm256_set1_epi16((int16_t)value); }

// Returns the two factors with which `madd` weighs the neighbours in a pair of words.
INLINE Vector factors(int first, int second) {
    return _mm256_unpacklo_epi16(words(first), words(second));
}

INLINE Vector load_as_words(const uint8_t *from) {
    return _mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i_u *)from));
}

INLINE void store_halves(void *low, void *high, Vector value) {
    _mm256_storeu2_m128i((__m128i_u *)high, (__m128i_u *)low, value);
}

// Transposes 8 x 8 words in each half of eight vectors.
INLINE void transpose_halves(Vector rows[8]) {
    Vector pairs[8], quads[8];
    UNROLLED for (int i = 0; i < 8; i += 2) {
        pairs[i] = _mm256_unpacklo_epi16(rows[i], rows[i + 1]);
        pairs[i + 1] = _mm256_unpackhi_epi16(rows[i], rows[i + 1]);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        int first = i / 2 * 4 + i % 2;
        quads[2 * i] = _mm256_unpacklo_epi32(pairs[first], pairs[first + 2]);
        quads[2 * i + 1] = _mm256_unpackhi_epi32(pairs[first], pairs[first + 2]);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        rows[2 * i] = _mm256_unpacklo_epi64(quads[i], quads[i + 4]);
        rows[2 * i + 1] = _mm256_unpackhi_epi64(quads[i], quads[i + 4]);
    }
}

typedef struct {
    void *data;
    size_t size;
} Buffer;

// Makes a buffer at least this large. Its content is then undefined.
static inline Status reserve(Buffer *buffer, size_t size) {
#ifdef FUZZING_BUILD_MODE_UNSAFE_FOR_PRODUCTION
    bool fits = false; // so that the sanitizer sees the very end of what was asked for
#else
    bool fits = buffer->data && size <= buffer->size;
    size += size / 4;
#endif
    if (!fits) {
        free(buffer->data);
        buffer->data = malloc(size);
        buffer->size = buffer->data ? size : 0;
    }
    return buffer->data ? OK : OUT_OF_MEMORY;
}

// A box of pixels. `bottom` and `right` are just outside it.
typedef struct {
    int top, left, bottom, right;
} Box;

// One channel's pixels from (top, left) on, which may be only a part of the image.
typedef struct {
    const uint8_t *pixels;
    size_t stride;
    int top, left;
} Plane;

typedef struct {
    Shape shape;
    Plane planes[CHANNELS];
} Image;

INLINE const uint8_t *pixel_at(const Plane *plane, int y, int x) {
    return plane->pixels + (size_t)(y - plane->top) * plane->stride + (x - plane->left);
}

INLINE int channels_of(int layout) { return layout == GREY ? 1 : CHANNELS; }

// These two say how many pixels share one sample of a channel, in each direction.
INLINE int rows_per_sample(int layout, int channel) {
    return channel && (layout == YCC_440 || layout == YCC_420) ? 2 : 1;
}

INLINE int columns_per_sample(int layout, int channel) {
    return channel && (layout == YCC_422 || layout == YCC_420) ? 2 : 1;
}
