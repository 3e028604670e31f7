// Walks a scan's MCUs (A.2): those above and beside a box are skipped, and those below it are
// never read. An MCU is one block of each colour channel, with the luma blocks that it covers.

#include "blocks.h"

enum {
    STUFFED = 0x00,
    FILL = 0xFF,
    FIRST_RESTART = 0xD0,
    RESTART_MARKERS = 8,
    END_OF_IMAGE = 0xD9,
    MOST_BLOCKS_PER_MCU = 6,
    DATA_SLACK = MOST_BLOCKS_PER_MCU * MOST_BLOCK_BYTES,
    MOST_BLOCKS_PER_BYTE = 4, // a block has at least two codes
};

typedef struct {
    Bits bits;
    int16_t dc[CHANNELS];
    const Decoder *decoder;
    const Jpeg *jpeg;
    int channels, luma_rows, luma_columns; // of blocks, in an MCU
    const uint8_t *data;                   // without stuffing and markers
    const size_t *starts;                  // of each restart interval in `data`, and then its end
    int interval_length;                   // in MCUs
    int mcu;                               // the next to be read
    int interval_end;                      // the first MCU of the next interval
    size_t last_bit;                       // of this interval
} Scan;

// One row of MCUs: for each row of blocks, its pairs.
typedef struct {
    int16_t *luma[2], *colour[CHANNELS - 1];
} Coefficients;

void prepare_decoder(Decoder *decoder) {
    for (int mask = 1; mask < 1 << LONGEST_VALUE; mask = 2 * mask + 1) {
        for (int raw = 0; raw <= mask; raw++) {
            decoder->values[mask + raw] = (int16_t)value_of(mask, raw);
        }
    }
    for (size_t index = 0; index < sizeof decoder->places; index++) {
        int place = NATURAL_ORDER[min((int)index, LAST_COEFFICIENT)];
        decoder->places[index] = place / BLOCK_SIDE * VECTOR_WORDS + place % BLOCK_SIDE;
    }
}

// Copies bytes up to the next 0xFF, and returns how many. It may write a vector beyond them.
static size_t copy_plain_bytes(const uint8_t *from, size_t size, uint8_t *to) {
    size_t at = 0;
    for (; at + VECTOR_BYTES <= size; at += VECTOR_BYTES) {
        Vector bytes = load(from + at);
        store(to + at, bytes);
        unsigned found = _mm256_movemask_epi8(_mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(-1)));
        if (found) {
            return at + __builtin_ctz(found);
        }
    }
    for (; at < size && from[at] != 0xFF; at++) {
        to[at] = from[at];
    }
    return at;
}

// Removes stuffed bytes and restart markers. This is what finds a truncated file.
static Status unstuff(const Jpeg *jpeg, uint8_t *data, size_t *starts, int intervals) {
    size_t read = 0, written = 0;
    starts[0] = 0;
    for (int interval = 0; interval < intervals;) {
        size_t plain = copy_plain_bytes(jpeg->scan + read, jpeg->scan_size - read, data + written);
        written += plain;
        read += plain + 2;
        if (read > jpeg->scan_size) {
            return DAMAGED;
        }
        int marker = jpeg->scan[read - 1];
        bool is_last = interval + 1 == intervals;
        if (marker == STUFFED) {
            data[written++] = 0xFF;
        } else if (marker == FILL) { // which some cameras put before a marker
            read--;
        } else if (marker ==
                   (is_last ? END_OF_IMAGE : FIRST_RESTART + interval % RESTART_MARKERS)) {
            starts[++interval] = written;
        } else {
            return UNSUPPORTED;
        }
    }
    memset(data + written, 0, DATA_SLACK);
    return OK;
}

static Status open_scan(Decoder *decoder, const Jpeg *jpeg, int mcus, Scan *scan) {
    // This bounds the memory that a short file can ask for.
    if ((size_t)mcus > MOST_BLOCKS_PER_BYTE * jpeg->scan_size) {
        return DAMAGED;
    }
    scan->interval_length = jpeg->restart_interval ? jpeg->restart_interval : mcus;
    int intervals = divide_up(mcus, scan->interval_length);
    TRY(reserve(&decoder->data, jpeg->scan_size + DATA_SLACK));
    TRY(reserve(&decoder->intervals, sizeof(size_t) * (intervals + 1)));
    scan->data = decoder->data.data;
    scan->starts = decoder->intervals.data;
    return unstuff(jpeg, decoder->data.data, decoder->intervals.data, intervals);
}

static void begin_interval(Scan *scan, int interval) {
    scan->bits = (Bits){.next = scan->data + scan->starts[interval]};
    memset(scan->dc, 0, sizeof scan->dc);
    scan->mcu = interval * scan->interval_length;
    scan->interval_end = scan->mcu + scan->interval_length;
    scan->last_bit = 8 * scan->starts[interval + 1];
}

INLINE bool is_sound(const Scan *scan, const Bits *bits) {
    return !bits->has_bad_code && bits_read(bits, scan->data) <= scan->last_bit;
}

// These two stay within an interval. The bits are copied, so that they can live in registers.
static __attribute__((noinline)) Status skip_mcus(Scan *scan, int count) {
    const Component *components = scan->jpeg->components;
    const int luma_blocks = scan->luma_rows * scan->luma_columns;
    Bits bits = scan->bits;
    for (int mcu = 0; mcu < count; mcu++) {
        for (int block = 0; block < luma_blocks; block++) {
            skip_block(&bits, scan->decoder, &components[0], &scan->dc[0]);
        }
        for (int channel = 1; channel < scan->channels; channel++) {
            skip_block(&bits, scan->decoder, &components[channel], &scan->dc[channel]);
        }
        if (!is_sound(scan, &bits)) {
            return DAMAGED;
        }
    }
    scan->bits = bits;
    scan->mcu += count;
    return OK;
}

INLINE int16_t *block_at(int16_t *pairs, unsigned column) {
    return pairs + column / 2 * PAIR_SIZE + column % 2 * BLOCK_SIDE;
}

static __attribute__((noinline)) Status read_mcus(Scan *scan, int first, int count,
                                                  const Coefficients *row) {
    const Component *components = scan->jpeg->components;
    Bits bits = scan->bits;
    for (int mcu = first; mcu < first + count; mcu++) {
        for (int y = 0; y < scan->luma_rows; y++) {
            for (int x = 0; x < scan->luma_columns; x++) {
                int16_t *block = block_at(row->luma[y], mcu * scan->luma_columns + x);
                read_block(&bits, scan->decoder, &components[0], &scan->dc[0], block);
            }
        }
        for (int channel = 1; channel < scan->channels; channel++) {
            int16_t *block = block_at(row->colour[channel - 1], mcu);
            read_block(&bits, scan->decoder, &components[channel], &scan->dc[channel], block);
        }
        if (!is_sound(scan, &bits)) {
            return DAMAGED;
        }
    }
    scan->bits = bits;
    scan->mcu += count;
    return OK;
}

// Goes on to an MCU. Whole restart intervals before it are jumped over.
static Status seek(Scan *scan, int mcu) {
    if (mcu >= scan->interval_end) {
        begin_interval(scan, mcu / scan->interval_length);
    }
    return skip_mcus(scan, mcu - scan->mcu);
}

static Status read_row(Scan *scan, int first_mcu, int count, const Coefficients *row) {
    for (int done = 0; done < count;) {
        TRY(seek(scan, first_mcu + done));
        int part = min(count - done, scan->interval_end - scan->mcu);
        TRY(read_mcus(scan, done, part, row));
        done += part;
    }
    return OK;
}

// Returns the MCUs that a box needs. Halved colour is interpolated from one more sample.
static Box mcus_for(const Scan *scan, Box box) {
    Shape shape = scan->jpeg->shape;
    int down = scan->luma_rows, across = scan->luma_columns;
    return (Box){
        .top = max(0, box.top - (down - 1)) / (BLOCK_SIDE * down),
        .left = max(0, box.left - 2 * (across - 1)) / (BLOCK_SIDE * across),
        .bottom = divide_up(min(shape.height, box.bottom + (down - 1)), BLOCK_SIDE * down),
        .right = divide_up(min(shape.width, box.right + 2 * (across - 1)), BLOCK_SIDE * across),
    };
}

static Status reserve_planes(Decoder *decoder, const Scan *scan, Box mcus, Image *image) {
    image->shape = scan->jpeg->shape;
    for (int channel = 0; channel < scan->channels; channel++) {
        int height = BLOCK_SIDE * (channel ? 1 : scan->luma_rows); // of one MCU in this plane
        int width = BLOCK_SIDE * (channel ? 1 : scan->luma_columns);
        size_t stride = round_up((mcus.right - mcus.left) * width, 2 * BLOCK_SIDE);
        Buffer *buffer = &decoder->planes[channel];
        TRY(reserve(buffer, stride * (mcus.bottom - mcus.top) * height + PLANE_SLACK));
        image->planes[channel] =
            (Plane){buffer->data, stride, mcus.top * height, mcus.left * width};
    }
    return OK;
}

static Status reserve_coefficients(Decoder *decoder, const Image *image, Coefficients *row) {
    size_t each = image->planes[0].stride * BLOCK_SIDE, size = 4 * each * sizeof(int16_t);
    TRY(reserve(&decoder->coefficients, size));
    int16_t *all = memset(decoder->coefficients.data, 0, size);
    *row = (Coefficients){{all, all + each}, {all + 2 * each, all + 3 * each}};
    return OK;
}

static Status transform_row(Decoder *decoder, const Scan *scan, const Image *image, int index,
                            const Coefficients *row) {
    for (int channel = 0; channel < scan->channels; channel++) {
        const int16_t *quantizers = scan->jpeg->components[channel].quantizers;
        size_t stride = image->planes[channel].stride;
        int rows = channel ? 1 : scan->luma_rows, pairs = (int)stride / (2 * BLOCK_SIDE);
        for (int y = 0; y < rows; y++) {
            uint8_t *out = decoder->planes[channel].data;
            out += (size_t)(index * rows + y) * BLOCK_SIDE * stride;
            int16_t *blocks = channel ? row->colour[channel - 1] : row->luma[y];
            TRY(inverse_dct(blocks, pairs, quantizers, out, stride));
        }
    }
    return OK;
}

Status decode_box(Decoder *decoder, const Jpeg *jpeg, Box box, Image *image) {
    Scan scan = {
        .decoder = decoder,
        .jpeg = jpeg,
        .channels = channels_of(jpeg->shape.layout),
        .luma_rows = rows_per_sample(jpeg->shape.layout, 1),
        .luma_columns = columns_per_sample(jpeg->shape.layout, 1),
    };
    Box all = mcus_for(&scan, (Box){0, 0, jpeg->shape.height, jpeg->shape.width});
    Box mcus = mcus_for(&scan, box);
    Coefficients row;
    TRY(open_scan(decoder, jpeg, all.bottom * all.right, &scan));
    TRY(reserve_planes(decoder, &scan, mcus, image));
    TRY(reserve_coefficients(decoder, image, &row));
    for (int y = mcus.top; y < mcus.bottom; y++) {
        TRY(read_row(&scan, y * all.right + mcus.left, mcus.right - mcus.left, &row));
        TRY(transform_row(decoder, &scan, image, y - mcus.top, &row));
    }
    return OK;
}
