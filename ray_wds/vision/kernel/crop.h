// The stages from decoded planes to a crop.

#pragma once

#include "common.h"

enum {
    // Each tap may be off by 1/256 of a level. More are needed only to shrink 16 to 48 times.
    MOST_TAPS = 96,
    WEIGHT_BITS = 14, // after the point, since a weight may be negative or above 1
};

// The weights of an antialiased resize along one axis.
typedef struct {
    int taps;                // for each pixel that is kept
    int begin, end;          // the image's pixels that any of them draws on
    const int32_t *firsts;   // each one's first tap
    const uint32_t *weights; // the same in both halves
    Buffer memory;
} Filter;

typedef struct {
    Filter rows, columns;
    Buffer converted, colour, strip, transposed, resized;
} Resizer;

Status make_filter(Filter *filter, Span span, Interpolation kind);

// Returns the pixels that the filters need, from an even column on.
Box box_drawn_on(const Resizer *resizer);

// Returns the bytes that `convert_row` needs for `scratch`.
size_t conversion_scratch_size(int width);

// Writes the RGB of `width` pixels from an even column on, and up to a vector beyond them.
void convert_row(const Image *image, int y, int left, int width, int16_t *scratch,
                 uint8_t *const out[CHANNELS]);

// Applies the filters, and writes three planes of the crop's size.
Status resize(Resizer *resizer, const Image *image, const Crop *crop, uint8_t *out);
