// The weights of Pillow's and torchvision's antialiased bilinear resize: a triangle around each
// pixel's centre, as wide as two pixels of the image or of the result, whichever is more.

#include "crop.h"

enum { WHOLE = 1 << 16, MOST_WEIGHT = WHOLE - 1, IN_BOTH_HALVES = WHOLE + 1 };

typedef struct {
    double centre; // like `begin` and `end`, counted from the start of the span
    int begin, end;
} Reach;

static Reach reach_of(Span span, double scale, int kept) {
    double centre = (span.first_kept + kept + 0.5) * scale, radius = scale > 1 ? scale : 1;
    return (Reach){
        .centre = centre,
        .begin = max(0, (int)(centre - radius + 0.5)),
        .end = min(span.length, (int)(centre + radius + 0.5)),
    };
}

// Rounds the running sum, so that the weights add up to a whole. `weights` begins at `reach.begin`.
static void weigh(Reach reach, double inverse_radius, uint32_t *weights) {
    double sums[MOST_TAPS], total = 0;
    int taps = reach.end - reach.begin, before = 0;
    for (int tap = 0; tap < taps; tap++) {
        double distance = __builtin_fabs(reach.begin + tap + 0.5 - reach.centre) * inverse_radius;
        total += distance < 1 ? 1 - distance : 0;
        sums[tap] = total;
    }
    double to_whole = WHOLE / total;
    for (int tap = 0; tap < taps; tap++) {
        int so_far = (int)(sums[tap] * to_whole + 0.5);
        weights[tap] = (uint32_t)min(so_far - before, MOST_WEIGHT) * IN_BOTH_HALVES;
        before = so_far;
    }
}

Status make_filter(Filter *filter, Span span) {
    double scale = (double)span.length / span.zoomed, inverse_radius = scale > 1 ? 1 / scale : 1;
    int taps = 0, end = reach_of(span, scale, span.kept - 1).end;
    for (int kept = 0; kept < span.kept; kept++) {
        Reach reach = reach_of(span, scale, kept);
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
        Reach reach = reach_of(span, scale, kept);
        int first = min(reach.begin, end - taps); // taps that a pixel has no use for weigh nothing
        firsts[kept] = span.start + first;
        weigh(reach, inverse_radius, weights + kept * taps + (reach.begin - first));
    }
    *filter = (Filter){taps, firsts[0], span.start + end, firsts, weights, filter->memory};
    return OK;
}

Box box_drawn_on(const Resizer *resizer) {
    const Filter *rows = &resizer->rows, *columns = &resizer->columns;
    return (Box){rows->begin, columns->begin / 2 * 2, rows->end, columns->end};
}
