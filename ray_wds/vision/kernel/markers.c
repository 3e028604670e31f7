// Reads the segments before the scan (annex B). It accepts 8-bit sequential files with one scan,
// that are grey, or YCbCr with colour at full or half size.

#include "jpeg.h"

enum {
    BASELINE_FRAME = 0xC0,
    EXTENDED_FRAME = 0xC1,
    HUFFMAN_TABLES = 0xC4,
    START_OF_IMAGE = 0xD8,
    START_OF_SCAN = 0xDA,
    QUANTIZATION_TABLES = 0xDB,
    RESTART_INTERVAL = 0xDD,
    JFIF = 0xE0,
    ADOBE = 0xEE,
    LAST_APPLICATION = 0xEF,
    COMMENT = 0xFE,
};

enum {
    FRAME_SIZE = 6, // without its components
    JFIF_SIZE = 14,
    ADOBE_SIZE = 12,
    ADOBE_YCBCR = 1,
    SAMPLED_ONCE = 0x11,
    LONGEST_SIDE = 65500, // libjpeg's limit
    NARROWEST_HALVED = 5, // libjpeg does not interpolate the colour of narrower images
};

const uint8_t NATURAL_ORDER[BLOCK_SIZE] = {
    0,  1,  8,  16, 9,  2,  3,  10, 17, 24, 32, 25, 18, 11, 4,  5,  12, 19, 26, 33, 40, 48,
    41, 34, 27, 20, 13, 6,  7,  14, 21, 28, 35, 42, 49, 56, 57, 50, 43, 36, 29, 22, 15, 23,
    30, 37, 44, 51, 58, 59, 52, 45, 38, 31, 39, 46, 53, 60, 61, 54, 47, 55, 62, 63,
};

typedef struct {
    const uint8_t *data;
    size_t size;
} Bytes;

// What the segments so far have said.
typedef struct {
    Decoder *decoder;
    Jpeg *jpeg;
    int channels; // 0 before the frame
    uint8_t identifiers[CHANNELS], quantizer_slots[CHANNELS];
    const uint8_t *quantizers[TABLE_SLOTS]; // in zigzag order
    bool has_dc[TABLE_SLOTS], has_ac[TABLE_SLOTS];
    bool has_jfif, has_adobe, adobe_says_ycbcr;
} Header;

static int big_endian(const uint8_t *data) { return data[0] << 8 | data[1]; }

// Cuts bytes off the front of `from`, if it has so many.
static Status take(Bytes *from, size_t size, Bytes *taken) {
    if (size > from->size) {
        return DAMAGED;
    }
    *taken = (Bytes){from->data, size};
    *from = (Bytes){from->data + size, from->size - size};
    return OK;
}

static Status take_segment(Bytes *file, int *marker, Bytes *segment) {
    Bytes head;
    TRY(take(file, 4, &head));
    int length = big_endian(head.data + 2); // which counts its own two bytes
    *marker = head.data[1];
    return head.data[0] != 0xFF || length < 2 ? UNSUPPORTED : take(file, length - 2, segment);
}

static Status choose_layout(Header *header, int luma_sampling) {
    Shape *shape = &header->jpeg->shape;
    int across = luma_sampling >> 4, down = luma_sampling & 0xF;
    if (across < 1 || across > 2 || down < 1 || down > 2) {
        return UNSUPPORTED;
    }
    const Layout layouts[2][2] = {{YCC_444, YCC_422}, {YCC_440, YCC_420}};
    shape->layout = header->channels == 1 ? GREY : layouts[down - 1][across - 1];
    bool is_halved = columns_per_sample(shape->layout, 1) == 2;
    return is_halved && shape->width < NARROWEST_HALVED ? UNSUPPORTED : OK;
}

static Status read_frame(Header *header, Bytes segment) {
    Bytes frame;
    TRY(take(&segment, FRAME_SIZE, &frame));
    int precision = frame.data[0], channels = frame.data[5];
    int height = big_endian(frame.data + 1), width = big_endian(frame.data + 3);
    if (header->channels || precision != 8 || (channels != 1 && channels != CHANNELS) ||
        segment.size != 3u * channels || !height || !width || max(height, width) > LONGEST_SIDE) {
        return UNSUPPORTED;
    }
    header->channels = channels;
    header->jpeg->shape = (Shape){.height = height, .width = width};
    for (int channel = 0; channel < channels; channel++) {
        const uint8_t *component = segment.data + 3 * channel;
        if ((channel && component[1] != SAMPLED_ONCE) || component[2] >= TABLE_SLOTS ||
            memchr(header->identifiers, component[0], channel)) {
            return UNSUPPORTED;
        }
        header->identifiers[channel] = component[0];
        header->quantizer_slots[channel] = component[2];
    }
    return choose_layout(header, segment.data[1]);
}

static Status read_huffman_tables(Header *header, Bytes segment) {
    while (segment.size) {
        Bytes name, counts, symbols;
        TRY(take(&segment, 1, &name));
        TRY(take(&segment, LONGEST_CODE, &counts));
        size_t total = 0;
        for (int i = 0; i < LONGEST_CODE; i++) {
            total += counts.data[i];
        }
        TRY(take(&segment, total, &symbols));
        int is_ac = name.data[0] >> 4, slot = name.data[0] & 0xF;
        if (is_ac > 1 || slot >= TABLE_SLOTS) {
            return DAMAGED;
        }
        HuffmanTable *tables = is_ac ? header->decoder->ac : header->decoder->dc;
        TRY(build_huffman_table(&tables[slot], counts.data, LONGEST_CODE + total, is_ac));
        (is_ac ? header->has_ac : header->has_dc)[slot] = true;
    }
    return OK;
}

static Status read_quantization_tables(Header *header, Bytes segment) {
    while (segment.size) {
        Bytes name, table;
        TRY(take(&segment, 1, &name));
        if (name.data[0] >= TABLE_SLOTS) { // which includes tables of 16 bits
            return UNSUPPORTED;
        }
        TRY(take(&segment, BLOCK_SIZE, &table));
        header->quantizers[name.data[0]] = table.data;
    }
    return OK;
}

static bool begins_with(Bytes segment, const char name[5], size_t least_size) {
    return segment.size >= least_size && memcmp(segment.data, name, 5) == 0;
}

// Three channels may also be RGB. These are libjpeg's signs, in its order.
static bool is_ycbcr(const Header *header) {
    if (header->has_jfif) {
        return true;
    }
    return header->has_adobe ? header->adobe_says_ycbcr : header->identifiers[0] != 'R';
}

static Status connect_component(Header *header, int channel, const uint8_t selector[2]) {
    int dc = selector[1] >> 4, ac = selector[1] & 0xF;
    const uint8_t *quantizers = header->quantizers[header->quantizer_slots[channel]];
    if (selector[0] != header->identifiers[channel] || dc >= TABLE_SLOTS || ac >= TABLE_SLOTS ||
        !header->has_dc[dc] || !header->has_ac[ac] || !quantizers) {
        return UNSUPPORTED;
    }
    Component *component = &header->jpeg->components[channel];
    component->dc = &header->decoder->dc[dc];
    component->ac = &header->decoder->ac[ac];
    for (int i = 0; i < BLOCK_SIZE; i++) {
        component->quantizers[NATURAL_ORDER[i]] = quantizers[i];
    }
    return OK;
}

static Status read_scan_header(Header *header, Bytes segment) {
    const uint8_t all_coefficients[] = {0, LAST_COEFFICIENT, 0};
    size_t channels = header->channels, selectors_end = 1 + 2 * channels;
    if (!channels || segment.size != selectors_end + sizeof all_coefficients ||
        segment.data[0] != channels || (channels == CHANNELS && !is_ycbcr(header)) ||
        memcmp(segment.data + selectors_end, all_coefficients, sizeof all_coefficients) != 0) {
        return UNSUPPORTED;
    }
    for (int channel = 0; channel < header->channels; channel++) {
        TRY(connect_component(header, channel, segment.data + 1 + 2 * channel));
    }
    return OK;
}

static Status read_segment(Header *header, int marker, Bytes segment) {
    switch (marker) {
    case BASELINE_FRAME:
    case EXTENDED_FRAME:
        return read_frame(header, segment);
    case HUFFMAN_TABLES:
        return read_huffman_tables(header, segment);
    case QUANTIZATION_TABLES:
        return read_quantization_tables(header, segment);
    case START_OF_SCAN:
        return read_scan_header(header, segment);
    case RESTART_INTERVAL:
        if (segment.size != 2) {
            return DAMAGED;
        }
        header->jpeg->restart_interval = big_endian(segment.data);
        return OK;
    case JFIF:
        header->has_jfif |= begins_with(segment, "JFIF", JFIF_SIZE);
        return OK;
    case ADOBE:
        if (begins_with(segment, "Adobe", ADOBE_SIZE)) {
            header->has_adobe = true;
            header->adobe_says_ycbcr = segment.data[ADOBE_SIZE - 1] == ADOBE_YCBCR;
        }
        return OK;
    default:
        return (marker > JFIF && marker <= LAST_APPLICATION) || marker == COMMENT ? OK
                                                                                  : UNSUPPORTED;
    }
}

Status read_markers(Decoder *decoder, const uint8_t *data, size_t size, Jpeg *jpeg) {
    Header header = {.decoder = decoder, .jpeg = jpeg};
    Bytes file = {data, size}, segment;
    jpeg->restart_interval = 0;
    TRY(take(&file, 2, &segment));
    if (segment.data[0] != 0xFF || segment.data[1] != START_OF_IMAGE) {
        return UNSUPPORTED;
    }
    for (int marker = START_OF_IMAGE; marker != START_OF_SCAN;) {
        TRY(take_segment(&file, &marker, &segment));
        TRY(read_segment(&header, marker, segment));
    }
    jpeg->scan = file.data;
    jpeg->scan_size = file.size;
    return OK;
}
