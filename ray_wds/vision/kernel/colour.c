// Turns a row of YCbCr into RGB planes, with the results of libjpeg: its triangle filter for
// halved colour, and its conversion in 16-bit fixed point.

#include "crop.h"

enum {
    MID_GREY = 128,
    // Only what a factor has beyond a whole number fits a word. These are in units of 2^-15,
    RED_BEYOND_CR = 13173,      // 1.402 - 1
    BLUE_BEYOND_TWO_CB = -7471, // 1.772 - 2
    // and these in units of 2^-16.
    GREEN_FROM_CB = -22554,       // -0.34414
    GREEN_BEYOND_MINUS_CR = 18734 // -0.71414 + 1
};

static int padded_width(int width) { return round_up(width, VECTOR_BYTES) + 2 * VECTOR_BYTES; }

size_t conversion_scratch_size(int width) { return 3 * sizeof(int16_t) * padded_width(width); }

// Weighs a row of samples 3 to 1 with its nearer neighbour, and so gives four times their values.
static void blend_rows(const Image *image, int channel, int y, int left, int count, int16_t *out) {
    int nearest = y, neighbour = y;
    if (rows_per_sample(image->shape.layout, channel) == 2) {
        nearest = y / 2;
        neighbour = y % 2 ? min(nearest + 1, (image->shape.height - 1) / 2) : max(nearest - 1, 0);
    }
    const uint8_t *near = pixel_at(&image->planes[channel], nearest, left);
    const uint8_t *far = pixel_at(&image->planes[channel], neighbour, left);
    for (int x = 0; x < count; x += VECTOR_WORDS) {
        Vector thrice = _mm256_mullo_epi16(load_as_words(near + x), words(3));
        store(out + x, _mm256_add_epi16(thrice, load_as_words(far + x)));
    }
}

// `sums` has an entry before its first and after its last. Rounding alternates, as a dither.
static void double_width(const int16_t *sums, int width, bool is_height_halved, int16_t *out) {
    Vector left_rounding = words(is_height_halved ? 8 : 4);
    Vector right_rounding = words(is_height_halved ? 7 : 8);
    for (int x = 0; 2 * x < width; x += VECTOR_WORDS) {
        Vector thrice = _mm256_mullo_epi16(load(sums + x), words(3));
        Vector left = _mm256_add_epi16(load(sums + x - 1), left_rounding);
        Vector right = _mm256_add_epi16(load(sums + x + 1), right_rounding);
        left = _mm256_srli_epi16(_mm256_add_epi16(thrice, left), 4);
        right = _mm256_srli_epi16(_mm256_add_epi16(thrice, right), 4);
        Vector low = _mm256_unpacklo_epi16(left, right), high = _mm256_unpackhi_epi16(left, right);
        store(out + 2 * x, _mm256_permute2x128_si256(low, high, LOW_HALVES));
        store(out + 2 * x + VECTOR_WORDS, _mm256_permute2x128_si256(low, high, HIGH_HALVES));
    }
}

static void upsample(const Image *image, int channel, int y, int left, int width, int16_t *scratch,
                     int16_t *out) {
    int layout = image->shape.layout;
    if (layout == YCC_440) {
        blend_rows(image, channel, y, left, width, out);
        for (int x = 0; x < width; x += VECTOR_WORDS) {
            Vector rounded = _mm256_add_epi16(load(out + x), words(1 + y % 2));
            store(out + x, _mm256_srli_epi16(rounded, 2));
        }
        return;
    }
    // One more sample on each side, which at the image's edge is the outermost again.
    int first = max(left / 2 - 1, 0);
    int count = min((left + width) / 2 + 1, divide_up(image->shape.width, 2)) - first;
    int16_t *sums = scratch + 1;
    blend_rows(image, channel, y, first, count, sums);
    sums[-1] = sums[0];
    sums[count] = sums[count - 1];
    double_width(sums + (left / 2 - first), width, layout == YCC_420, out);
}

INLINE Vector green_part(Vector cb_and_cr) {
    Vector sum = _mm256_madd_epi16(cb_and_cr, factors(GREEN_FROM_CB, GREEN_BEYOND_MINUS_CR));
    return _mm256_srai_epi32(_mm256_add_epi32(sum, _mm256_set1_epi32(1 << 15)), 16);
}

INLINE void to_rgb(Vector luma, Vector cb, Vector cr, Vector rgb[CHANNELS]) {
    cb = _mm256_sub_epi16(cb, words(MID_GREY));
    cr = _mm256_sub_epi16(cr, words(MID_GREY));
    Vector red = _mm256_add_epi16(cr, _mm256_mulhrs_epi16(cr, words(RED_BEYOND_CR)));
    Vector green = _mm256_packs_epi32(green_part(_mm256_unpacklo_epi16(cb, cr)),
                                      green_part(_mm256_unpackhi_epi16(cb, cr)));
    Vector blue = _mm256_add_epi16(cb, _mm256_mulhrs_epi16(cb, words(BLUE_BEYOND_TWO_CB)));
    rgb[0] = _mm256_add_epi16(luma, red);
    rgb[1] = _mm256_add_epi16(luma, _mm256_sub_epi16(green, cr));
    rgb[2] = _mm256_add_epi16(luma, _mm256_add_epi16(blue, cb));
}

INLINE void store_rgb(const Vector first[CHANNELS], const Vector second[CHANNELS], int x,
                      uint8_t *const out[CHANNELS]) {
    UNROLLED for (int channel = 0; channel < CHANNELS; channel++) {
        Vector bytes = _mm256_packus_epi16(first[channel], second[channel]);
        store(out[channel] + x, _mm256_permute4x64_epi64(bytes, IN_LANE_ORDER));
    }
}

static void convert_full_colour(const Image *image, int y, int left, int width,
                                uint8_t *const out[CHANNELS]) {
    const uint8_t *luma = pixel_at(&image->planes[0], y, left);
    const uint8_t *cb = pixel_at(&image->planes[1], y, left);
    const uint8_t *cr = pixel_at(&image->planes[2], y, left);
    for (int x = 0; x < width; x += VECTOR_BYTES) {
        Vector rgb[2][CHANNELS];
        UNROLLED for (int half = 0; half < 2; half++) {
            int at = x + half * VECTOR_WORDS;
            to_rgb(load_as_words(luma + at), load_as_words(cb + at), load_as_words(cr + at),
                   rgb[half]);
        }
        store_rgb(rgb[0], rgb[1], x, out);
    }
}

static void convert_halved_colour(const Image *image, int y, int left, int width, int16_t *scratch,
                                  uint8_t *const out[CHANNELS]) {
    const uint8_t *luma = pixel_at(&image->planes[0], y, left);
    int16_t *cb = scratch + padded_width(width), *cr = cb + padded_width(width);
    upsample(image, 1, y, left, width, scratch, cb);
    upsample(image, 2, y, left, width, scratch, cr);
    for (int x = 0; x < width; x += VECTOR_BYTES) {
        Vector rgb[2][CHANNELS];
        UNROLLED for (int half = 0; half < 2; half++) {
            int at = x + half * VECTOR_WORDS;
            to_rgb(load_as_words(luma + at), load(cb + at), load(cr + at), rgb[half]);
        }
        store_rgb(rgb[0], rgb[1], x, out);
    }
}

void convert_row(const Image *image, int y, int left, int width, int16_t *scratch,
                 uint8_t *const out[CHANNELS]) {
    if (image->shape.layout == YCC_444) {
        convert_full_colour(image, y, left, width, out);
    } else {
        convert_halved_colour(image, y, left, width, scratch, out);
    }
}
