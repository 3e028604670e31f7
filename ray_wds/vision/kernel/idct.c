// The inverse DCT of two blocks at a time, with the results of libjpeg's accurate integer method.
//
// That method is a network of multiplications and sums without rounding in between. So each output
// is a fixed sum of the eight inputs, and the tables below hold its factors.

#include "jpeg.h"

enum {
    FACTOR_BITS = 13,
    EXTRA_BITS = 2, // that the first pass keeps
    FIRST_SHIFT = FACTOR_BITS - EXTRA_BITS,
    SECOND_SHIFT = FACTOR_BITS + EXTRA_BITS + 3,
    MID_GREY = 128,
    // No picture gives more than about 4,100 between the passes. Beyond this, libraries overflow.
    OVER_THE_LIMIT = ~((1 << 14) - 1),
};

// For outputs 0 and 1, of inputs 0, 4, 2 and 6. Outputs 3 and 2 subtract the last two instead.
static const int EVEN_FACTORS[2][4] = {
    {8192, 8192, 10703, 4433},
    {8192, -8192, 4433, -10704},
};
// For outputs 0 to 3, of inputs 1, 3, 5 and 7. Outputs 7 to 4 subtract these instead.
static const int ODD_FACTORS[4][4] = {
    {11363, 9633, 6437, 2260},
    {9633, -2259, -11362, -6436},
    {6437, -11362, 2261, 9633},
    {2260, -6436, 9633, -11363},
};

INLINE Vector weighed(Vector pair, const int *two) {
    return _mm256_madd_epi16(pair, factors(two[0], two[1]));
}

// `pairs` are the inputs in the order of the tables, for four columns of each block.
INLINE void transform_half(const Vector pairs[4], int shift, int offset, Vector out[BLOCK_SIDE]) {
    Vector rounding = _mm256_set1_epi32((1 << (shift - 1)) + (offset << shift));
    Vector even[4];
    UNROLLED for (int i = 0; i < 2; i++) {
        Vector shared = _mm256_add_epi32(weighed(pairs[0], EVEN_FACTORS[i]), rounding);
        Vector mirrored = weighed(pairs[1], EVEN_FACTORS[i] + 2);
        even[i] = _mm256_add_epi32(shared, mirrored);
        even[3 - i] = _mm256_sub_epi32(shared, mirrored);
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        Vector odd = _mm256_add_epi32(weighed(pairs[2], ODD_FACTORS[i]),
                                      weighed(pairs[3], ODD_FACTORS[i] + 2));
        out[i] = _mm256_srai_epi32(_mm256_add_epi32(even[i], odd), shift);
        out[BLOCK_SIDE - 1 - i] = _mm256_srai_epi32(_mm256_sub_epi32(even[i], odd), shift);
    }
}

INLINE void transform_columns(Vector rows[BLOCK_SIDE], int shift, int offset) {
    const int inputs[4][2] = {{0, 4}, {2, 6}, {1, 3}, {5, 7}};
    Vector left[4], right[4], left_out[BLOCK_SIDE], right_out[BLOCK_SIDE];
    UNROLLED for (int i = 0; i < 4; i++) {
        left[i] = _mm256_unpacklo_epi16(rows[inputs[i][0]], rows[inputs[i][1]]);
        right[i] = _mm256_unpackhi_epi16(rows[inputs[i][0]], rows[inputs[i][1]]);
    }
    transform_half(left, shift, offset, left_out);
    transform_half(right, shift, offset, right_out);
    UNROLLED for (int i = 0; i < BLOCK_SIDE; i++) {
        rows[i] = _mm256_packs_epi32(left_out[i], right_out[i]);
    }
}

INLINE void dequantize(int16_t *pair, const int16_t *quantizers, Vector rows[BLOCK_SIDE]) {
    UNROLLED for (int y = 0; y < BLOCK_SIDE; y++) {
        __m128i row = _mm_loadu_si128((const __m128i_u *)(quantizers + y * BLOCK_SIDE));
        int16_t *coefficients = pair + y * VECTOR_WORDS;
        rows[y] = _mm256_mullo_epi16(load(coefficients), _mm256_broadcastsi128_si256(row));
        store(coefficients, _mm256_setzero_si256());
    }
}

Status inverse_dct(int16_t *pairs, int count, const int16_t *quantizers, uint8_t *out,
                   size_t stride) {
    Vector magnitudes = _mm256_setzero_si256();
    for (int pair = 0; pair < count; pair++, out += 2 * BLOCK_SIDE) {
        Vector rows[BLOCK_SIDE];
        dequantize(pairs + pair * PAIR_SIZE, quantizers, rows);
        transform_columns(rows, FIRST_SHIFT, 0);
        UNROLLED for (int y = 0; y < BLOCK_SIDE; y++) {
            magnitudes = _mm256_or_si256(magnitudes, _mm256_abs_epi16(rows[y]));
        }
        transpose_halves(rows);
        transform_columns(rows, SECOND_SHIFT, MID_GREY);
        transpose_halves(rows);
        UNROLLED for (int y = 0; y < BLOCK_SIDE; y += 2) {
            Vector both = _mm256_packus_epi16(rows[y], rows[y + 1]);
            both = _mm256_permute4x64_epi64(both, IN_LANE_ORDER);
            store_halves(out + y * stride, out + (y + 1) * stride, both);
        }
    }
    return _mm256_testz_si256(magnitudes, words(OVER_THE_LIMIT)) ? OK : DAMAGED;
}
