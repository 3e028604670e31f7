// The fuzzer's entry point. An input is 16 bytes that choose a crop, and then a file.
//
// Beyond what the sanitizers find, a crop must be the same from the file and from its planes.

#include "../../ray_wds/vision/kernel/kernel.h"

#include <stdlib.h>
#include <string.h>

enum { CHOICES = 16, MOST_PIXELS = 1 << 16, UNCHECKED_SIDE = 40 };

static Span span_within(int side, const uint8_t choices[7]) {
    Span span = {.start = (choices[0] << 8 | choices[1]) % side, .zoomed = 1 + choices[2]};
    span.length = side - span.start - (choices[3] << 8 | choices[4]) % (side - span.start);
    span.first_kept = choices[5] % span.zoomed;
    span.kept = 1 + choices[6] % 64 % (span.zoomed - span.first_kept);
    return span;
}

// Returns a copy that ends exactly where its content does.
static uint8_t *exact_copy(const uint8_t *data, size_t size) {
    return memcpy(malloc(size), data, size);
}

// Takes the choices for a size and a shift, and the file's first bytes for an image.
static void try_shifting(const uint8_t *input, size_t input_size) {
    int height = 1 + input[0] % 8, width = 1 + input[1] % 32;
    size_t size = 3 * (size_t)height * width;
    if (size <= input_size) {
        Shift shift = {input[2] % 32 - 16, input[3] % 128 - 64, input[14] % 2};
        uint8_t *image = exact_copy(input, size), *out = malloc(size);
        if (shift_images(image, size, height, width, &shift, 1, out, size) != OK) {
            abort();
        }
        free(image);
        free(out);
    }
}

// Takes the choices for a size and two steps, and the file's first bytes for an image.
static void try_adjusting(const uint8_t *input, size_t input_size) {
    if (input[0] <= input_size) {
        Adjustment steps[] = {{input[1] % 6 - 1, (input[2] - 24) / 32.0f}, {input[3] % 4, 0}};
        memcpy(&steps[1].factor, input + 4, sizeof(float));
        uint8_t *image = exact_copy(input, input[0]);
        adjust_colours(image, input[0], steps, 1 + input[8] % 2);
        free(image);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *input, size_t input_size) {
    static Workspace *workspace;
    static uint8_t whole[3 * MOST_PIXELS + PLANE_SLACK];
    if (input_size < CHOICES) {
        return 0;
    }
    try_shifting(input, input_size);
    try_adjusting(input, input_size);
    workspace = workspace ? workspace : workspace_new();
    const uint8_t *jpeg = input + CHOICES;
    size_t jpeg_size = input_size - CHOICES, written = 0;
    Shape shape = {UNCHECKED_SIDE, UNCHECKED_SIDE, GREY};
    Status decoded = decode_jpeg(workspace, jpeg, jpeg_size, &shape, whole, sizeof whole, &written);

    Crop crop = {span_within(shape.height, input), span_within(shape.width, input + 7),
                 input[14] % 2, BILINEAR + input[14] / 2 % 3};
    size_t out_size = 3 * (size_t)crop.rows.kept * crop.columns.kept;
    uint8_t *direct = malloc(out_size), *later = malloc(out_size);
    Status cropped = crop_jpeg(workspace, jpeg, jpeg_size, &crop, direct, out_size);
    if (decoded == OK) {
        uint8_t *planes = exact_copy(whole, written);
        Status status = crop_pixels(workspace, planes, written, &shape, &crop, later, out_size);
        if (status != cropped || (status == OK && memcmp(direct, later, out_size) != 0)) {
            abort();
        }
        shape.layout = input[15] % 8 - 1; // as a damaged cache might say
        crop_pixels(workspace, planes, written, &shape, &crop, later, out_size);
        free(planes);
    }
    free(direct);
    free(later);
    return 0;
}
