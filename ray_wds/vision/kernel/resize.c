// Resizes in strips of 16 rows, whose values are less 128 and have eight bits after the point.
//
// Rows are blended a vector at a time. The strip is then transposed, so that a column is a vector
// and can be blended in the same way, and transposed back. The image's rows become RGB only as they
// are needed, in a ring that stays in the processor's cache.

#include "crop.h"

// A product has a bit less after the point, which leaves room for a filter's overshoot.
enum { STRIP_ROWS = VECTOR_WORDS, PRODUCT_BITS = 8 + WEIGHT_BITS - 15 };

// Turns bytes into signed ones that are less 128, and back.
INLINE Vector recentred(Vector bytes) { return _mm256_xor_si256(bytes, _mm256_set1_epi8(-128)); }

typedef struct {
    Resizer *resizer;
    const Image *image;
    Box box;
    int stride;        // the box's width, in whole vectors
    int channels;      // 1 for grey
    bool is_converted; // or else the planes are read where they are
    int ring_rows;     // a power of two
    int next_row;      // to be converted
} Source;

static uint8_t *ring_row(const Source *source, int channel, int y) {
    size_t index = (y & (source->ring_rows - 1)) * CHANNELS + channel;
    return (uint8_t *)source->resizer->converted.data + index * source->stride;
}

static void convert_up_to(Source *source, int first, int end) {
    int left = source->box.left, width = source->box.right - left;
    for (int y = max(source->next_row, first); y < end; y++) {
        uint8_t *const out[] = {ring_row(source, 0, y), ring_row(source, 1, y),
                                ring_row(source, 2, y)};
        convert_row(source->image, y, left, width, source->resizer->colour.data, out);
    }
    source->next_row = max(source->next_row, end);
}

INLINE void blend_rows(const uint8_t *const *rows, const uint32_t *weights, int width,
                       uint16_t *restrict out, int taps) {
    const Vector zero = _mm256_setzero_si256();
    for (int x = 0; x < width; x += VECTOR_BYTES) {
        Vector low = zero, high = zero;
        UNROLLED for (int tap = 0; tap < taps; tap++) {
            Vector bytes = recentred(load(rows[tap] + x));
            Vector weight = _mm256_set1_epi32((int)weights[tap]);
            Vector low_part = _mm256_mulhrs_epi16(_mm256_unpacklo_epi8(zero, bytes), weight);
            Vector high_part = _mm256_mulhrs_epi16(_mm256_unpackhi_epi8(zero, bytes), weight);
            low = _mm256_add_epi16(low, low_part);
            high = _mm256_add_epi16(high, high_part);
        }
        // The doubling saturates. `low` is pixels 0-7 and 16-23, which `transpose_strip` sorts.
        store(out + x, _mm256_adds_epi16(low, low));
        store(out + x + VECTOR_WORDS, _mm256_adds_epi16(high, high));
    }
}

INLINE void blend_columns(const uint16_t *columns, const Filter *filter, int left, const Crop *crop,
                          uint16_t *restrict out, int taps) {
    const int width = crop->columns.kept, flip = crop->flip;
    const int32_t *firsts = filter->firsts;
    const uint32_t *weights = filter->weights;
    for (int x = 0; x < width; x++, weights += taps) {
        const uint16_t *column = columns + (firsts[x] - left) * STRIP_ROWS;
        Vector sum = words(1 << (PRODUCT_BITS - 1));
        UNROLLED for (int tap = 0; tap < taps; tap++) {
            Vector weight = _mm256_set1_epi32((int)weights[tap]);
            sum =
                _mm256_add_epi16(sum, _mm256_mulhrs_epi16(load(column + tap * STRIP_ROWS), weight));
        }
        store(out + (flip ? width - 1 - x : x) * STRIP_ROWS, _mm256_srai_epi16(sum, PRODUCT_BITS));
    }
}

// Passes `taps` as a constant in the usual cases, so that the compiler can unroll the blend.
#define WITH_TAPS(taps, blend, ...)                                                                \
    do {                                                                                           \
        switch (taps) {                                                                            \
        case 2:                                                                                    \
            blend(__VA_ARGS__, 2);                                                                 \
            break;                                                                                 \
        case 3:                                                                                    \
            blend(__VA_ARGS__, 3);                                                                 \
            break;                                                                                 \
        case 4:                                                                                    \
            blend(__VA_ARGS__, 4);                                                                 \
            break;                                                                                 \
        case 5:                                                                                    \
            blend(__VA_ARGS__, 5);                                                                 \
            break;                                                                                 \
        default:                                                                                   \
            blend(__VA_ARGS__, taps);                                                              \
        }                                                                                          \
    } while (0)

static uint16_t *strip_row(const Source *source, int channel, int y) {
    size_t index = channel * STRIP_ROWS + y;
    return (uint16_t *)source->resizer->strip.data + index * source->stride;
}

static void resize_row(Source *source, int kept) {
    const Filter *filter = &source->resizer->rows;
    const int taps = filter->taps, first = filter->firsts[kept];
    if (source->is_converted) {
        convert_up_to(source, first, first + taps);
    }
    for (int channel = 0; channel < source->channels; channel++) {
        const Plane *plane = &source->image->planes[channel];
        const uint8_t *rows[MOST_TAPS];
        for (int tap = 0; tap < taps; tap++) {
            rows[tap] = source->is_converted ? ring_row(source, channel, first + tap)
                                             : pixel_at(plane, first + tap, source->box.left);
        }
        uint16_t *out = strip_row(source, channel, kept % STRIP_ROWS);
        WITH_TAPS(taps, blend_rows, rows, filter->weights + kept * taps, source->stride, out);
    }
}

static void transpose_strip(const uint16_t *strip, int stride, uint16_t *columns) {
    const int stored_at[4] = {0, 16, 8, 24}; // each group of eight pixels, in a vector of bytes
    for (int x = 0; x < stride; x += 8) {
        const uint16_t *group = strip + x / VECTOR_BYTES * VECTOR_BYTES + stored_at[x / 8 % 4];
        Vector rows[8];
        UNROLLED for (int y = 0; y < 8; y++) {
            rows[y] = _mm256_loadu2_m128i((const __m128i_u *)(group + (y + 8) * stride),
                                          (const __m128i_u *)(group + y * stride));
        }
        transpose_halves(rows);
        UNROLLED for (int i = 0; i < 8; i++) { store(columns + (x + i) * STRIP_ROWS, rows[i]); }
    }
}

// Writes 16 columns as 16 rows of bytes.
INLINE void write_tile(const uint16_t *columns, uint8_t *out, size_t stride) {
    Vector left[8], right[8];
    UNROLLED for (int x = 0; x < 8; x++) {
        left[x] = load(columns + x * STRIP_ROWS);
        right[x] = load(columns + (x + 8) * STRIP_ROWS);
    }
    transpose_halves(left);
    transpose_halves(right);
    UNROLLED for (int y = 0; y < 8; y++) {
        Vector rows = recentred(_mm256_packs_epi16(left[y], right[y]));
        store_halves(out + y * stride, out + (y + 8) * stride, rows);
    }
}

static void write_strip(const uint16_t *columns, int height, int width, uint8_t *out) {
    for (int x = 0; x < width; x += STRIP_ROWS) {
        if (height == STRIP_ROWS && x + STRIP_ROWS <= width) {
            write_tile(columns + x * STRIP_ROWS, out + x, width);
            continue;
        }
        uint8_t tile[STRIP_ROWS * STRIP_ROWS];
        write_tile(columns + x * STRIP_ROWS, tile, STRIP_ROWS);
        for (int y = 0; y < height; y++) {
            memcpy(out + y * width + x, tile + y * STRIP_ROWS, min(STRIP_ROWS, width - x));
        }
    }
}

static void finish_strip(const Source *source, int channel, const Crop *crop, int height,
                         uint8_t *out) {
    const Filter *filter = &source->resizer->columns;
    uint16_t *columns = source->resizer->transposed.data, *resized = source->resizer->resized.data;
    transpose_strip(strip_row(source, channel, 0), source->stride, columns);
    WITH_TAPS(filter->taps, blend_columns, columns, filter, source->box.left, crop, resized);
    write_strip(resized, height, crop->columns.kept, out);
}

static Status open_source(Resizer *resizer, const Image *image, int out_width, Source *source) {
    Box box = box_drawn_on(resizer);
    int layout = image->shape.layout, width = box.right - box.left, ring_rows = 1;
    while (ring_rows < resizer->rows.taps) {
        ring_rows *= 2;
    }
    *source = (Source){
        .resizer = resizer,
        .image = image,
        .box = box,
        .stride = round_up(width, VECTOR_BYTES),
        .channels = channels_of(layout),
        .is_converted = layout != GREY && layout != RGB_PLANES,
        .ring_rows = ring_rows,
    };
    size_t stride = source->stride, column_size = STRIP_ROWS * sizeof(uint16_t);
    TRY(reserve(&resizer->converted, CHANNELS * ring_rows * stride));
    TRY(reserve(&resizer->colour, conversion_scratch_size(width)));
    TRY(reserve(&resizer->strip, CHANNELS * stride * column_size));
    TRY(reserve(&resizer->transposed, stride * column_size));
    return reserve(&resizer->resized, round_up(out_width, STRIP_ROWS) * column_size);
}

// A batch is larger than the processor's cache, and tiles are written in an order that it misses.
INLINE void warm_up(const uint8_t *row, int width) {
    for (int x = 0; x < width; x += 2 * VECTOR_BYTES) {
        __builtin_prefetch(row + x);
    }
}

Status resize(Resizer *resizer, const Image *image, const Crop *crop, uint8_t *out) {
    const int height = crop->rows.kept, width = crop->columns.kept;
    const size_t plane_size = (size_t)height * width;
    Source source;
    TRY(open_source(resizer, image, width, &source));
    for (int top = 0; top < height; top += STRIP_ROWS) {
        int rows = min(STRIP_ROWS, height - top);
        for (int y = top; y < top + rows; y++) {
            for (int channel = 0; channel < source.channels; channel++) {
                warm_up(out + channel * plane_size + (size_t)y * width, width);
            }
            resize_row(&source, y);
        }
        for (int channel = 0; channel < source.channels; channel++) {
            uint8_t *strip = out + channel * plane_size + (size_t)top * width;
            finish_strip(&source, channel, crop, rows, strip);
        }
    }
    for (int channel = source.channels; channel < CHANNELS; channel++) {
        memcpy(out + channel * plane_size, out, plane_size);
    }
    return OK;
}
