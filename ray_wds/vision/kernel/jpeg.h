// The stages of the JPEG decoder. Names and sections are those of ITU-T T.81.

#pragma once

#include "common.h"

enum {
    BLOCK_SIDE = 8,
    BLOCK_SIZE = 64,
    LAST_COEFFICIENT = 63,
    // Two neighbouring blocks are stored row by row, so that a row of both is one vector.
    PAIR_SIZE = 2 * BLOCK_SIZE,
    TABLE_SLOTS = 4,
    LONGEST_CODE = 16,
    LONGEST_VALUE = 11, // bits, for 8-bit samples
    MOST_SYMBOLS = 256,
    PEEK_BITS = 11,
    END_OF_BLOCK = 128, // an advance that ends any block
};

// Where each coefficient of the zigzag sequence lies in its block.
extern const uint8_t NATURAL_ORDER[BLOCK_SIZE];

// What one code means. It is packed into an integer, which stays in a register:
// bits 0-7 the length of the code and its value, 8-15 how far it advances in the block, and
// 16-31 the mask of the value. Zero means "not here".
typedef uint32_t Symbol;

INLINE unsigned length_of(Symbol symbol) { return symbol & 0x3F; }
INLINE unsigned advance_of(Symbol symbol) { return (symbol >> 8) & 0xFF; }
INLINE unsigned mask_of(Symbol symbol) { return symbol >> 16; }

// Returns the number that a value's bits stand for (figure F.12).
INLINE int value_of(int mask, int raw) { return 2 * raw > mask ? raw : raw - mask; }

// The coefficient that comes before a symbol in the same peek: bits 0-15 are the mask of the
// symbol's value, 16-23 the lead's advance, and 24-31 its value. Where none comes, it is a zero in
// the next place, which the symbol may overwrite.
typedef uint32_t Lead;

INLINE Lead lead_of(int mask, int value, int advance) {
    return (Lead)mask | (Lead)advance << 16 | (Lead)value << 24;
}

typedef struct {
    Symbol by_peek[1 << PEEK_BITS];
    // The length and advance of a lead and its symbol together, for blocks that are read.
    uint16_t steps[1 << PEEK_BITS];
    Lead leads[1 << PEEK_BITS];
    // The length and advance of all the codes in a peek together, for blocks that are skipped.
    uint16_t hops[1 << PEEK_BITS];
    // Longer codes are found by their length, as in F.2.2.3.
    Symbol in_order[MOST_SYMBOLS];
    int32_t code_ends[LONGEST_CODE + 1], first_indexes[LONGEST_CODE + 1];
    // Most files use the same tables, which are then not built again.
    uint8_t definition[LONGEST_CODE + MOST_SYMBOLS];
    size_t definition_size;
} HuffmanTable;

typedef struct {
    const HuffmanTable *dc, *ac;
    int16_t quantizers[BLOCK_SIZE]; // in natural order
} Component;

typedef struct {
    Shape shape;
    Component components[CHANNELS];
    int restart_interval; // in MCUs; 0 for none
    const uint8_t *scan;  // and all that follows it
    size_t scan_size;
} Jpeg;

typedef struct {
    HuffmanTable dc[TABLE_SLOTS], ac[TABLE_SLOTS];
    int16_t values[2 << LONGEST_VALUE]; // by a value's mask plus its bits
    uint8_t places[256];                // in a pair of blocks, by the index in the zigzag sequence
    Buffer data, intervals, coefficients, planes[CHANNELS];
} Decoder;

// `definition` is a count for each length of code, and then the symbols.
Status build_huffman_table(HuffmanTable *table, const uint8_t *definition, size_t size, bool is_ac);

// Returns the symbol whose code begins these 16 bits, or zero.
Symbol find_long_code(const HuffmanTable *table, unsigned bits);

Status read_markers(Decoder *decoder, const uint8_t *data, size_t size, Jpeg *jpeg);

// Turns pairs of blocks into eight rows of pixels, and leaves their coefficients zero.
Status inverse_dct(int16_t *pairs, int count, const int16_t *quantizers, uint8_t *out,
                   size_t stride);

void prepare_decoder(Decoder *decoder);

// Decodes the planes that the colours in a box depend on. They last until the next call.
Status decode_box(Decoder *decoder, const Jpeg *jpeg, Box box, Image *image);
