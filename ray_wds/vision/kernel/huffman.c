// Builds the tables that turn the next bits of a scan into a symbol (annex C).

#include "jpeg.h"

enum {
    SIXTEEN_ZEROS = 0xF0,
    PEEKS = 1 << PEEK_BITS,
    LONGEST_HOP = 64, // coefficients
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

// What a peek of each number of bits holds, at 1 << bits plus the peek. Zero is no whole code.
typedef struct {
    Symbol firsts[2 * PEEKS];
    uint16_t hops[2 * PEEKS];
} Peeks;

// Fills in the peeks of `bits` that begin with one code, from the shorter peeks that follow it.
static void join_to(Peeks *peeks, Symbol symbol, int at, int count, int bits) {
    int rest = advance_of(symbol) == END_OF_BLOCK ? 0 : max(0, bits - (int)length_of(symbol));
    for (int part = at; part < at + count; part += 1 << rest) {
        for (int i = 0; i < 1 << rest; i++) {
            uint16_t after = peeks->hops[(1 << rest) + i], joined = (uint16_t)(symbol + after);
            peeks->firsts[part + i] = symbol;
            peeks->hops[part + i] =
                advance_of(joined) % END_OF_BLOCK < LONGEST_HOP ? joined : (uint16_t)symbol;
        }
    }
}

// Fills in the steps that begin with one code. It leads if its value is short and a code follows.
static void lead_with(HuffmanTable *table, const Peeks *peeks, Symbol symbol, int at, int count) {
    int mask = (int)mask_of(symbol), advance = (int)advance_of(symbol);
    bool may_lead = advance != END_OF_BLOCK && mask <= INT8_MAX;
    int rest = may_lead ? max(0, PEEK_BITS - (int)length_of(symbol)) : 0;
    for (int raw = 0; raw < count >> rest; raw++) {
        Lead alone = lead_of(mask, 0, 1), lead = lead_of(0, value_of(mask, raw), advance);
        for (int i = 0; i < 1 << rest; i++) {
            Symbol next = peeks->firsts[(1 << rest) + i];
            table->steps[at + (raw << rest) + i] = (uint16_t)(symbol + next);
            table->leads[at + (raw << rest) + i] = next ? lead | mask_of(next) : alone;
        }
    }
}

// Joins the symbols whose codes lie within a peek. The last one's value may reach beyond it.
static void join_symbols(HuffmanTable *table) {
    Peeks peeks = {0};
    for (int peek = 0; peek < PEEKS; peek++) { // no block has room for these advances
        peeks.hops[PEEKS + peek] = BLOCK_SIZE << 8;
        table->leads[peek] = lead_of(0, 0, BLOCK_SIZE);
    }
    for (int bits = 1; bits <= PEEK_BITS; bits++) {
        for (int length = 1, code = 0; length <= bits; length++, code *= 2) {
            for (int count = 1 << (bits - length); code < table->code_ends[length]; code++) {
                Symbol symbol = table->in_order[table->first_indexes[length] + code];
                if (symbol) {
                    join_to(&peeks, symbol, (1 << bits) + code * count, count, bits);
                }
                if (symbol && bits == PEEK_BITS) {
                    lead_with(table, &peeks, symbol, code * count, count);
                }
            }
        }
    }
    memcpy(table->hops, peeks.hops + PEEKS, sizeof table->hops);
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
        join_symbols(table);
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
