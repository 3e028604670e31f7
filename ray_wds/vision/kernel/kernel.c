// The entry points: they check their arguments, and call the stages in turn.

#include "crop.h"
#include "jpeg.h"

enum {
    LONGEST_SIDE = 1 << 20, // keeps all arithmetic within a row far inside an int
    MOST_KEPT_BYTES = 32 << 20,
};

struct Workspace {
    Decoder decoder;
    Resizer resizer;
};

// Frees the buffers that are larger than `most`.
static void trim(Workspace *workspace, size_t most) {
    Decoder *decoder = &workspace->decoder;
    Resizer *resizer = &workspace->resizer;
    Buffer *buffers[] = {
        &decoder->data,      &decoder->intervals, &decoder->coefficients, &decoder->planes[0],
        &decoder->planes[1], &decoder->planes[2], &resizer->rows.memory,  &resizer->columns.memory,
        &resizer->converted, &resizer->colour,    &resizer->strip,        &resizer->transposed,
        &resizer->resized,
    };
    for (size_t i = 0; i < sizeof buffers / sizeof *buffers; i++) {
        if (buffers[i]->size > most) {
            free(buffers[i]->data);
            *buffers[i] = (Buffer){0};
        }
    }
}

Workspace *workspace_new(void) {
    Workspace *workspace = calloc(1, sizeof(Workspace));
    if (workspace) {
        prepare_decoder(&workspace->decoder);
    }
    return workspace;
}

void workspace_free(Workspace *workspace) {
    if (workspace) {
        trim(workspace, 0);
        free(workspace);
    }
}

static bool is_side(int32_t side) { return side > 0 && side <= LONGEST_SIDE; }

static bool lies_within(int32_t start, int32_t length, int32_t whole) {
    return is_side(whole) && start >= 0 && is_side(length) && start <= whole - length;
}

static Status make_filters(Resizer *resizer, Shape shape, const Crop *crop, size_t out_size) {
    Span rows = crop->rows, columns = crop->columns;
    if (!lies_within(rows.start, rows.length, shape.height) ||
        !lies_within(columns.start, columns.length, shape.width) ||
        !lies_within(rows.first_kept, rows.kept, rows.zoomed) ||
        !lies_within(columns.first_kept, columns.kept, columns.zoomed) ||
        crop->interpolation < BILINEAR || crop->interpolation > LANCZOS ||
        out_size != (size_t)CHANNELS * rows.kept * columns.kept) {
        return BAD_ARGUMENT;
    }
    TRY(make_filter(&resizer->rows, rows, crop->interpolation));
    return make_filter(&resizer->columns, columns, crop->interpolation);
}

// Describes a whole image whose planes follow each other, and returns the bytes that it needs.
static size_t lay_out(Shape shape, const uint8_t *pixels, size_t available, Image *image) {
    image->shape = shape;
    size_t size = 0;
    for (int channel = 0; channel < channels_of(shape.layout); channel++) {
        size_t stride = divide_up(shape.width, columns_per_sample(shape.layout, channel));
        image->planes[channel] = (Plane){size < available ? pixels + size : NULL, stride, 0, 0};
        size += stride * divide_up(shape.height, rows_per_sample(shape.layout, channel));
    }
    return size + PLANE_SLACK;
}

static Status decode_and_resize(Workspace *workspace, const Jpeg *jpeg, const Crop *crop,
                                uint8_t *out, size_t out_size) {
    Image image;
    TRY(make_filters(&workspace->resizer, jpeg->shape, crop, out_size));
    TRY(decode_box(&workspace->decoder, jpeg, box_drawn_on(&workspace->resizer), &image));
    return resize(&workspace->resizer, &image, crop, out);
}

Status crop_jpeg(Workspace *workspace, const uint8_t *data, size_t size, const Crop *crop,
                 uint8_t *out, size_t out_size) {
    Jpeg jpeg;
    TRY(read_markers(&workspace->decoder, data, size, &jpeg));
    Status status = decode_and_resize(workspace, &jpeg, crop, out, out_size);
    trim(workspace, MOST_KEPT_BYTES);
    return status;
}

Status crop_pixels(Workspace *workspace, const uint8_t *pixels, size_t size, const Shape *shape,
                   const Crop *crop, uint8_t *out, size_t out_size) {
    Image image;
    TRY(make_filters(&workspace->resizer, *shape, crop, out_size));
    if (shape->layout < GREY || shape->layout > YCC_420 ||
        lay_out(*shape, pixels, size, &image) > size) {
        return BAD_ARGUMENT;
    }
    return resize(&workspace->resizer, &image, crop, out);
}

static void copy_planes(const Image *from, const Image *to, uint8_t *out) {
    for (int channel = 0; channel < channels_of(to->shape.layout); channel++) {
        size_t width = to->planes[channel].stride;
        int height = divide_up(to->shape.height, rows_per_sample(to->shape.layout, channel));
        for (int y = 0; y < height; y++, out += width) {
            memcpy(out, pixel_at(&from->planes[channel], y, 0), width);
        }
    }
}

static Status convert_planes(Resizer *resizer, const Image *from, uint8_t *out) {
    int height = from->shape.height, width = from->shape.width;
    size_t stride = round_up(width, VECTOR_BYTES);
    TRY(reserve(&resizer->converted, CHANNELS * stride));
    uint8_t *row = resizer->converted.data;
    uint8_t *const rows[CHANNELS] = {row, row + stride, row + 2 * stride};
    for (int y = 0; y < height; y++) {
        convert_row(from, y, 0, width, NULL, rows);
        for (int channel = 0; channel < CHANNELS; channel++) {
            memcpy(out + ((size_t)channel * height + y) * width, rows[channel], width);
        }
    }
    return OK;
}

static Status decode_whole(Workspace *workspace, const Jpeg *jpeg, Shape *shape, uint8_t *out,
                           size_t out_size, size_t *written) {
    Image decoded, packed;
    *shape = jpeg->shape;
    if (shape->layout == YCC_444) { // RGB is no larger, and spares each crop the conversion
        shape->layout = RGB_PLANES;
    }
    *written = lay_out(*shape, out, out_size, &packed);
    if (*written > out_size) {
        return BAD_ARGUMENT;
    }
    TRY(decode_box(&workspace->decoder, jpeg, (Box){0, 0, shape->height, shape->width}, &decoded));
    memset(out + *written - PLANE_SLACK, 0, PLANE_SLACK);
    if (shape->layout == RGB_PLANES) {
        return convert_planes(&workspace->resizer, &decoded, out);
    }
    copy_planes(&decoded, &packed, out);
    return OK;
}

Status decode_jpeg(Workspace *workspace, const uint8_t *data, size_t size, Shape *shape,
                   uint8_t *out, size_t out_size, size_t *written) {
    Jpeg jpeg;
    TRY(read_markers(&workspace->decoder, data, size, &jpeg));
    Status status = decode_whole(workspace, &jpeg, shape, out, out_size, written);
    trim(workspace, MOST_KEPT_BYTES);
    return status;
}
