// Turns a batch's bytes into floats, with the results of torch's multiplication and addition.

#include "common.h"

enum {
    VECTOR_FLOATS = 8,
    // A batch of more floats than this would only push everything else out of the cache.
    MOST_CACHED_FLOATS = 1 << 20,
};

INLINE void normalise_plane(const uint8_t *bytes, size_t size, float scale, float shift, float *out,
                            bool bypass_cache) {
    size_t at = 0;
    for (; at < size && (uintptr_t)(out + at) % VECTOR_BYTES; at++) {
        out[at] = bytes[at] * scale + shift;
    }
    for (; at + VECTOR_FLOATS <= size; at += VECTOR_FLOATS) {
        Vector integers = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i_u *)(bytes + at)));
        __m256 floats = _mm256_mul_ps(_mm256_cvtepi32_ps(integers), _mm256_set1_ps(scale));
        floats = _mm256_add_ps(floats, _mm256_set1_ps(shift));
        if (bypass_cache) {
            _mm256_stream_ps(out + at, floats);
        } else {
            _mm256_store_ps(out + at, floats);
        }
    }
    for (; at < size; at++) {
        out[at] = bytes[at] * scale + shift;
    }
}

Status normalise(const uint8_t *bytes, size_t size, size_t plane_size, const float scales[3],
                 const float shifts[3], float *out, size_t out_count) {
    if (!plane_size || size % plane_size || size != out_count) {
        return BAD_ARGUMENT;
    }
    for (size_t plane = 0; plane < size / plane_size; plane++) {
        size_t at = plane * plane_size, channel = plane % CHANNELS;
        normalise_plane(bytes + at, plane_size, scales[channel], shifts[channel], out + at,
                        size > MOST_CACHED_FLOATS);
    }
    _mm_sfence();
    return OK;
}
