// The weights of Pillow's and torchvision's antialiased resize: a curve around each pixel's centre,
// on the scale of the image's pixels or of the result's, whichever are larger.

#include "crop.h"

enum { IN_BOTH_HALVES = (1 << 16) + 1 };

typedef struct {
    double centre; // like `begin` and `end`, counted from the start of the span
    int begin, end;
} Reach;

// sinc(x) sinc(x / 3), from the series of the second alone, since sin 3u = 3 sin u - 4 sin^3 u.
INLINE double lanczos(double x) {
    double u = x * 3.14159265358979323846 / 3, sinc = 1;
    UNROLLED for (int n = 16; n > 0; n -= 2) { sinc = 1 - sinc * u * u * (1.0 / (n * (n + 1))); }
    return sinc * sinc * (1 - 4.0 / 3 * u * u * sinc * sinc);
}

INLINE double bicubic(double x) {
    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : ((2.5 - 0.5 * x) * x - 4) * x + 2;
}

INLINE double curve(Interpolation kind, double x) {
    return x >= kind ? 0 : kind == BILINEAR ? 1 - x : kind == BICUBIC ? bicubic(x) : lanczos(x);
}

static Reach reach_of(Span span, double scale, double radius, int kept) {
    double centre = (span.first_kept + kept + 0.5) * scale;
    return (Reach){
        .centre = centre,
        .begin = max(0, (int)(centre - radius + 0.5)),
        .end = min(span.length, (int)(centre + radius + 0.5)),
    };
}

// Rounds the running sum, so that the weights add up to a whole. `weights` begins at `reach.begin`.
static void weigh(Reach reach, Interpolation kind, double per_pixel, uint32_t *weights) {
    double sums[MOST_TAPS], total = 0;
    int taps = reach.end - reach.begin, before = 0;
    for (int tap = 0; tap < taps; tap++) {
        total += curve(kind, __builtin_fabs(reach.begin + tap + 0.5 - reach.centre) * per_pixel);
        sums[tap] = total;
    }
    double to_whole = (1 << WEIGHT_BITS) / total;
    for (int tap = 0; tap < taps; tap++) {
        int so_far = _mm_cvtsd_si32(_mm_set_sd(sums[tap] * to_whole));
        weights[tap] = (uint32_t)(uint16_t)(so_far - before) * IN_BOTH_HALVES;
        before = so_far;
    }
}

Status make_filter(Filter *filter, Span span, Interpolation kind) {
    double scale = (double)span.length / span.zoomed, unit = scale > 1 ? scale : 1;
    int taps = 0, end = reach_of(span, scale, kind * unit, span.kept - 1).end;
    for (int kept = 0; kept < span.kept; kept++) {
        Reach reach = reach_of(span, scale, kind * unit, kept);
        taps = max(taps, reach.end - reach.begin);
    }
    if (taps > MOST_TAPS) {
        return UNSUPPORTED;
    }
    size_t size = sizeof(uint32_t) * span.kept * (1 + taps);
    TRY(reserve(&filter->memory, size));
    int32_t *firsts = memset(filter->memory.data, 0, size);
    uint32_t *weights = (uint32_t *)firsts + span.kept;
    for (int kept = 0; kept < span.kept; kept++) {
        Reach reach = reach_of(span, scale, kind * unit, kept);
        int first = min(reach.begin, end - taps); // taps that a pixel has no use for weigh nothing
        firsts[kept] = span.start + first;
        weigh(reach, kind, 1 / unit, weights + kept * taps + (reach.begin - first));
    }
    *filter = (Filter){taps, firsts[0], span.start + end, firsts, weights, filter->memory};
    return OK;
}

Box box_drawn_on(const Resizer *resizer) {
    const Filter *rows = &resizer->rows, *columns = &resizer->columns;
    return (Box){rows->begin, columns->begin / 2 * 2, rows->end, columns->end};
}
