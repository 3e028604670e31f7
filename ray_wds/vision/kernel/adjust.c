// The steps of torchvision's ColorJitter on three planes, 16 pixels at a time and in fixed point.

#include "common.h"

enum {
    FACTOR_BITS = 12,
    ONE = 1 << FACTOR_BITS,
    LARGEST_FACTOR = 7,   // so that it fits a word
    HUE_BITS = 3,         // after the point: 16 sextants of 255 levels then fit a word
    GREY_FROM_RED = 9794, // 0.2989, and the next two 0.587 and 0.114, in units of 2^-15
    GREY_FROM_GREEN = 19235,
    GREY_FROM_BLUE = 3736,
};

// Returns a * first + b * second + offset, with `weights` from `factors`, and shifted down.
INLINE Vector mix(Vector a, Vector b, Vector weights, const Vector offsets[2], int shift) {
    Vector low = _mm256_madd_epi16(_mm256_unpacklo_epi16(a, b), weights);
    Vector high = _mm256_madd_epi16(_mm256_unpackhi_epi16(a, b), weights);
    return _mm256_packs_epi32(_mm256_srai_epi32(_mm256_add_epi32(low, offsets[0]), shift),
                              _mm256_srai_epi32(_mm256_add_epi32(high, offsets[1]), shift));
}

INLINE Vector grey_of(const Vector rgb[CHANNELS]) {
    const Vector zero = _mm256_setzero_si256(), weight = factors(GREY_FROM_BLUE, 0);
    Vector blue[] = {_mm256_madd_epi16(_mm256_unpacklo_epi16(rgb[2], zero), weight),
                     _mm256_madd_epi16(_mm256_unpackhi_epi16(rgb[2], zero), weight)};
    return mix(rgb[0], rgb[1], factors(GREY_FROM_RED, GREY_FROM_GREEN), blue, 15);
}

// The hue is counted in levels, each sextant as long as the pixel's chroma, so nothing is divided.
// A channel is at its top for two sextants, at its bottom for two, and linear between them.
INLINE void turn_hue(Vector rgb[CHANNELS], int sextants) {
    const Vector r = rgb[0], g = rgb[1], b = rgb[2];
    Vector top = _mm256_max_epi16(r, _mm256_max_epi16(g, b));
    Vector chroma = _mm256_sub_epi16(top, _mm256_min_epi16(r, _mm256_min_epi16(g, b)));
    Vector hue = _mm256_add_epi16(_mm256_sub_epi16(r, g), _mm256_slli_epi16(chroma, 2));
    Vector if_green = _mm256_add_epi16(_mm256_sub_epi16(b, r), _mm256_slli_epi16(chroma, 1));
    hue = _mm256_blendv_epi8(hue, if_green, _mm256_cmpeq_epi16(top, g));
    hue = _mm256_blendv_epi8(hue, _mm256_sub_epi16(g, b), _mm256_cmpeq_epi16(top, r));
    Vector turn = _mm256_slli_epi16(chroma, 15 - FACTOR_BITS + HUE_BITS);
    turn = _mm256_mulhrs_epi16(turn, words(sextants));
    hue = _mm256_add_epi16(_mm256_slli_epi16(hue, HUE_BITS), turn);
    Vector sextant = _mm256_slli_epi16(chroma, HUE_BITS);
    Vector circle = _mm256_mullo_epi16(sextant, words(6));
    UNROLLED for (int channel = 0; channel < CHANNELS; channel++) {
        Vector at = _mm256_add_epi16(hue, _mm256_mullo_epi16(sextant, words(5 - 2 * channel)));
        at = _mm256_min_epu16(at, _mm256_sub_epi16(at, circle));
        at = _mm256_min_epu16(at, _mm256_sub_epi16(at, circle));
        Vector drop = _mm256_min_epi16(at, _mm256_subs_epu16(_mm256_slli_epi16(sextant, 2), at));
        Vector level = _mm256_slli_epi16(top, HUE_BITS);
        level = _mm256_sub_epi16(level, _mm256_min_epi16(drop, sextant));
        level = _mm256_add_epi16(level, _mm256_srli_epi16(level, 8)); // 1.0 is nearly 256 there
        rgb[channel] = _mm256_srli_epi16(level, HUE_BITS);
    }
}

// Beyond `count`, which is less than a vector only at the end, the pixels are black.
INLINE void load_pixels(const uint8_t *image, size_t plane, size_t count, Vector rgb[CHANNELS]) {
    UNROLLED for (int channel = 0; channel < CHANNELS; channel++) {
        uint8_t bytes[VECTOR_WORDS] = {0};
        rgb[channel] = load_as_words(memcpy(bytes, image + channel * plane, count));
    }
}

INLINE int sum_of_grey(const uint8_t *image, size_t plane, size_t count) {
    Vector rgb[CHANNELS];
    load_pixels(image, plane, count, rgb);
    Vector sums = _mm256_sad_epu8(grey_of(rgb), _mm256_setzero_si256());
    return (int)(sums[0] + sums[1] + sums[2] + sums[3]);
}

static double mean_grey(const uint8_t *image, size_t plane) {
    size_t sum = 0, at = 0;
    for (; at + VECTOR_WORDS <= plane; at += VECTOR_WORDS) {
        sum += sum_of_grey(image + at, plane, VECTOR_WORDS);
    }
    return (double)(sum + sum_of_grey(image + at, plane, plane - at)) / plane;
}

INLINE void adjust_pixels(uint8_t *image, size_t plane, size_t count, int kind, int factor,
                          int offset) {
    Vector rgb[CHANNELS], offsets[] = {_mm256_set1_epi32(offset), _mm256_set1_epi32(offset)};
    load_pixels(image, plane, count, rgb);
    Vector grey = kind == SATURATION ? grey_of(rgb) : _mm256_setzero_si256();
    if (kind == HUE) {
        turn_hue(rgb, factor);
    }
    UNROLLED for (int channel = 0; channel < CHANNELS; channel++) {
        Vector value = rgb[channel];
        if (kind != HUE) {
            value = mix(value, grey, factors(factor, ONE - factor), offsets, FACTOR_BITS);
        }
        value = _mm256_permute4x64_epi64(_mm256_packus_epi16(value, value), IN_LANE_ORDER);
        memcpy(image + channel * plane, &value, count);
    }
}

INLINE void adjust(uint8_t *image, size_t plane, int kind, int factor, int offset) {
    size_t at = 0;
    for (; at + VECTOR_WORDS <= plane; at += VECTOR_WORDS) {
        adjust_pixels(image + at, plane, VECTOR_WORDS, kind, factor, offset);
    }
    adjust_pixels(image + at, plane, plane - at, kind, factor, offset);
}

Status adjust_colours(uint8_t *image, size_t size, const Adjustment *steps, size_t count) {
    const size_t plane = size / CHANNELS;
    for (size_t i = 0; i < count; i++) { // before any is applied
        float least = steps[i].kind == HUE ? -0.5 : 0, most = least ? 0.5 : LARGEST_FACTOR;
        bool is_known = steps[i].kind >= BRIGHTNESS && steps[i].kind <= HUE;
        if (!(plane && size % CHANNELS == 0 && is_known && steps[i].factor >= least &&
              steps[i].factor <= most)) {
            return BAD_ARGUMENT;
        }
    }
    for (size_t i = 0; i < count; i++) {
        double factor = steps[i].factor;
        int fixed = (int)(factor * ONE + 0.5);
        if (steps[i].kind == HUE) {
            adjust(image, plane, HUE, (int)((factor + (factor < 0)) * 6 * ONE + 0.5), 0);
        } else if (steps[i].kind == SATURATION) {
            adjust(image, plane, SATURATION, fixed, 0);
        } else {
            double level = steps[i].kind == CONTRAST ? mean_grey(image, plane) : 0;
            adjust(image, plane, CONTRAST, fixed, (int)(level * (ONE - fixed)));
        }
    }
    return OK;
}
