// The image kernel: decodes a crop of a baseline JPEG, resizes it, and writes it into a batch.
//
// It reads files from the web. So it takes only the common subset, and answers anything unusual or
// damaged with a status, on which the caller turns to a library. Each buffer comes with its size.
// ../native.py mirrors the declarations here, and KERNEL_VERSION changes whenever they do.
//
// The stages are markers.c and huffman.c (the header), scan.c and blocks.h (the coefficients),
// idct.c (planes of pixels), colour.c (RGB rows), and filter.c and resize.c (the crop).
// adjust.c jitters colours, and shift.c and normalise.c work on whole batches.

#pragma once

#include <stddef.h>
#include <stdint.h>

#define EXPORTED __attribute__((visibility("default")))

enum {
    KERNEL_VERSION = 3,
    // Planes are read a vector at a time, so this many bytes must follow their last pixel.
    PLANE_SLACK = 64,
};

typedef enum {
    OK = 0,
    UNSUPPORTED = 1,
    DAMAGED = 2,
    BAD_ARGUMENT = 3,
    OUT_OF_MEMORY = 4,
} Status;

// How decoded pixels lie in memory. Planes follow each other, and no row is padded.
typedef enum {
    GREY = 0,
    RGB_PLANES = 1,
    YCC_444 = 2,
    YCC_422 = 3, // colour has half the width
    YCC_440 = 4, // half the height
    YCC_420 = 5, // half of both
} Layout;

typedef struct {
    int32_t height, width;
    int32_t layout;
} Shape;

// Along one axis: a span of the image is resized to `zoomed` pixels, of which some are kept.
typedef struct {
    int32_t start, length;
    int32_t zoomed;
    int32_t first_kept, kept;
} Span;

// Each is the number of pixels that its filter reaches to either side.
typedef enum { BILINEAR = 1, BICUBIC = 2, LANCZOS = 3 } Interpolation;

typedef struct {
    Span rows, columns;
    int32_t flip;
    int32_t interpolation;
} Crop;

// A crop of the image's own size that begins at (top, left), and so may reach outside it.
typedef struct {
    int32_t top, left;
    int32_t flip;
} Shift;

// The steps of ColorJitter, which numbers them alike.
enum { BRIGHTNESS = 0, CONTRAST = 1, SATURATION = 2, HUE = 3 };

typedef struct {
    int32_t kind;
    float factor;
} Adjustment;

// Memory and tables that last from one image to the next. Each thread needs its own.
typedef struct Workspace Workspace;

// Returns 0 if this processor lacks the instructions, and then nothing else may be called.
EXPORTED int kernel_version(void);

EXPORTED Workspace *workspace_new(void);
EXPORTED void workspace_free(Workspace *workspace);

// Both write the crop as three planes of rows.kept x columns.kept bytes.
EXPORTED Status crop_jpeg(Workspace *workspace, const uint8_t *jpeg, size_t jpeg_size,
                          const Crop *crop, uint8_t *out, size_t out_size);
EXPORTED Status crop_pixels(Workspace *workspace, const uint8_t *pixels, size_t pixels_size,
                            const Shape *shape, const Crop *crop, uint8_t *out, size_t out_size);

// Decodes a whole image for `crop_pixels`, which then gives the same bytes as `crop_jpeg`.
EXPORTED Status decode_jpeg(Workspace *workspace, const uint8_t *jpeg, size_t jpeg_size,
                            Shape *shape, uint8_t *out, size_t out_size, size_t *written);

// Crops `count` images of three planes, each by its own shift. What lies outside is black.
EXPORTED Status shift_images(const uint8_t *images, size_t size, int32_t height, int32_t width,
                             const Shift *shifts, size_t count, uint8_t *out, size_t out_size);

// Applies `count` steps in turn to an image of three planes, in place.
EXPORTED Status adjust_colours(uint8_t *image, size_t size, const Adjustment *steps, size_t count);

// Turns images of three planes into floats: byte x scale + shift, with a pair for each plane.
EXPORTED Status normalise(const uint8_t *bytes, size_t size, size_t plane_size,
                          const float scales[3], const float shifts[3], float *out,
                          size_t out_count);
