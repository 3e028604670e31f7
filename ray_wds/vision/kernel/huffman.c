// Builds the tables that turn the next bits of a scan into a symbol (annex C).

#include "jpeg.h"

enum {
    SIXTEEN_ZEROS = 0xF0,
    PEEKS = 1 << PEEK_BITS,
    LONGEST_HOP = 48, // coefficients: with one more symbol, an advance still fits its byte
};

static Symbol symbol_for(int code_length, uint8_t meaning, bool is_ac) {
    unsigned value_length = is_ac ? meaning & 0xF : meaning;
    if (value_length > LONGEST_VALUE) {
        return 0;
    }
    unsigned advance = 0;
    if (is_ac) {
        advance = value_length || meaning == SIXTEEN_ZEROS ? (meaning >> 4) + 1u : END_OF_BLOCK;
    }
    return (code_length + value_length) | advance << 8 | ((1u << value_length) - 1) << 16;
}

static void fill_peeks(HuffmanTable *table, int code, int length, Symbol symbol) {
    int free_bits = PEEK_BITS - length;
    for (int i = 0; i < 1 << free_bits; i++) {
        table->by_peek[(code << free_bits) + i] = symbol;
    }
}

// Joins the symbols whose codes lie within a peek. The last one's value may reach beyond it.
static uint16_t hop_for(const HuffmanTable *table, unsigned peek) {
    unsigned length = 0, advance = 0;
    while (length < PEEK_BITS && advance < LONGEST_HOP) {
        Symbol symbol = table->by_peek[(peek << length) % PEEKS];
        unsigned code_length = length_of(symbol) - __builtin_popcount(mask_of(symbol));
        if (!symbol || length + code_length > PEEK_BITS) {
            break;
        }
        length += length_of(symbol);
        advance += advance_of(symbol);
    }
    // A peek that holds no whole code gets an advance that no block has room for.
    return length ? length | advance << 8 : BLOCK_SIZE << 8;
}

static Status assign_codes(HuffmanTable *table, const uint8_t *definition, bool is_ac) {
    const uint8_t *counts = definition, *meanings = definition + LONGEST_CODE;
    int code = 0, index = 0;
    for (int length = 1; length <= LONGEST_CODE; length++) {
        int end = code + counts[length - 1];
        if (end >= 1 << length) { // no code may be all ones
            return DAMAGED;
        }
        table->first_indexes[length] = index - code;
        for (; code < end; code++, index++) {
            table->in_order[index] = symbol_for(length, meanings[index], is_ac);
            if (!is_ac && !table->in_order[index]) {
                return DAMAGED;
            }
            if (length <= PEEK_BITS) {
                fill_peeks(table, code, length, table->in_order[index]);
            }
        }
        table->code_ends[length] = end;
        code *= 2;
    }
    return OK;
}

Status build_huffman_table(HuffmanTable *table, const uint8_t *definition, size_t size,
                           bool is_ac) {
    if (size > sizeof table->definition) {
        return DAMAGED;
    }
    if (size == table->definition_size && memcmp(table->definition, definition, size) == 0) {
        return OK;
    }
    table->definition_size = 0;
    memset(table->by_peek, 0, sizeof table->by_peek);
    TRY(assign_codes(table, definition, is_ac));
    if (is_ac) {
        for (unsigned peek = 0; peek < PEEKS; peek++) {
            table->hops[peek] = hop_for(table, peek);
        }
    }
    memcpy(table->definition, definition, size);
    table->definition_size = size;
    return OK;
}

Symbol find_long_code(const HuffmanTable *table, unsigned bits) {
    for (int length = 1; length <= LONGEST_CODE; length++) {
        int code = bits >> (LONGEST_CODE - length);
        if (code < table->code_ends[length]) {
            return table->in_order[table->first_indexes[length] + code];
        }
    }
    return 0;
}
