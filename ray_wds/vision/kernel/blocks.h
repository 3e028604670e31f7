// Reads one block's coefficients from a scan's bits (F.2.2), or passes over them.
//
// Nothing here checks for the end of the data. A block has a bounded length, so the data is
// followed by MOST_BLOCK_BYTES for each block of an MCU, and the caller checks after each MCU.

#pragma once

#include "jpeg.h"

enum {
    MOST_BLOCK_BYTES = BLOCK_SIZE * (LONGEST_CODE + LONGEST_VALUE) / 8 + 16,
    WINDOW_BITS = 64,
};

typedef struct {
    uint64_t window; // the next bits, from the top down
    const uint8_t *next;
    unsigned held; // how many of them `next` has moved past; only the low six bits count
    bool has_bad_code;
} Bits;

// Afterwards the window has at least 56 bits, which is enough for two symbols.
INLINE void refill(Bits *bits) {
    uint64_t bytes;
    memcpy(&bytes, bits->next, sizeof bytes);
    bits->held %= WINDOW_BITS;
    bits->window |= __builtin_bswap64(bytes) >> bits->held;
    bits->next += (WINDOW_BITS - 1 - bits->held) / 8;
    bits->held |= WINDOW_BITS - 8;
}

// A symbol's other fields are multiples of 64, so they need not be masked off for `held`.
INLINE void consume(Bits *bits, Symbol symbol) {
    bits->window <<= length_of(symbol);
    bits->held -= symbol;
}

INLINE size_t bits_read(const Bits *bits, const uint8_t *start) {
    return 8 * (size_t)(bits->next - start) - bits->held % WINDOW_BITS;
}

INLINE unsigned peek(const Bits *bits) { return bits->window >> (WINDOW_BITS - PEEK_BITS); }

INLINE Symbol next_symbol(Bits *bits, const HuffmanTable *table) {
    Symbol symbol = table->by_peek[peek(bits)];
    if (RARELY(!symbol)) {
        symbol = find_long_code(table, bits->window >> (WINDOW_BITS - LONGEST_CODE));
        if (!symbol) {
            bits->has_bad_code = true;
            symbol = 1 | END_OF_BLOCK << 8;
        }
    }
    return symbol;
}

// Consumes a symbol and returns its value. A table gives the sign, which would be a poor branch.
INLINE int16_t take_value(Bits *bits, Symbol symbol, unsigned mask, const Decoder *decoder) {
    unsigned raw = (bits->window >> (-symbol % WINDOW_BITS)) & mask;
    consume(bits, symbol);
    return decoder->values[mask + raw];
}

INLINE void read_dc(Bits *bits, const Decoder *decoder, const Component *component, int16_t *dc) {
    refill(bits);
    Symbol symbol = next_symbol(bits, component->dc);
    *dc = (int16_t)(*dc + take_value(bits, symbol, mask_of(symbol), decoder));
}

// Returns the coefficient's index. The end of a block puts a zero in the last, as yet empty, place.
INLINE unsigned read_ac(Bits *bits, const Decoder *decoder, const HuffmanTable *table,
                        unsigned index, int16_t *block) {
    Lead lead = table->leads[peek(bits)];
    Symbol symbol = table->steps[peek(bits)];
    unsigned lead_index = index + ((lead >> 16) & 0xFF);
    if (RARELY(lead_index >= LAST_COEFFICIENT)) { // the block may end with the lead
        symbol = next_symbol(bits, table);
        index += advance_of(symbol);
        block[decoder->places[index]] = take_value(bits, symbol, mask_of(symbol), decoder);
        return index;
    }
    int16_t value = take_value(bits, symbol, lead & 0xFFFF, decoder);
    index += advance_of(symbol);
    block[decoder->places[lead_index]] = (int16_t)((int32_t)lead >> 24);
    block[decoder->places[index]] = value;
    return index;
}

// `block` is the left or right one of a pair, and zero. `dc` is the running prediction.
INLINE void read_block(Bits *bits, const Decoder *decoder, const Component *component, int16_t *dc,
                       int16_t *block) {
    const HuffmanTable *table = component->ac;
    read_dc(bits, decoder, component, dc);
    block[0] = *dc;
    unsigned index = read_ac(bits, decoder, table, 0, block);
    while (index < LAST_COEFFICIENT) {
        refill(bits);
        index = read_ac(bits, decoder, table, index, block);
        if (index >= LAST_COEFFICIENT) {
            break;
        }
        index = read_ac(bits, decoder, table, index, block);
    }
}

// Passes over all the codes in a peek, unless the block would end among them.
INLINE bool try_hop(Bits *bits, const HuffmanTable *table, unsigned *index) {
    Symbol hop = table->hops[peek(bits)];
    if (*index + advance_of(hop) >= LAST_COEFFICIENT) {
        return false;
    }
    *index += advance_of(hop);
    consume(bits, hop);
    return true;
}

INLINE void skip_block(Bits *bits, const Decoder *decoder, const Component *component,
                       int16_t *dc) {
    const HuffmanTable *table = component->ac;
    read_dc(bits, decoder, component, dc);
    for (unsigned index = 0; index < LAST_COEFFICIENT;) {
        while (try_hop(bits, table, &index)) {
            refill(bits);
            if (!try_hop(bits, table, &index)) {
                break;
            }
        }
        refill(bits);
        Symbol last = table->hops[peek(bits)];
        bool ends_properly = index + advance_of(last) - END_OF_BLOCK < LAST_COEFFICIENT;
        if (!ends_properly) { // the codes may run into the next block, so take only one
            last = next_symbol(bits, table);
        }
        index += advance_of(last);
        consume(bits, last);
    }
}
