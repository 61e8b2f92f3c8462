/* Real caches interleave periodically: by page, then perhaps by head or row. So segments whose
 * spans cross are folded onto one period of their longest stride, which sets them apart in
 * n log n. Only those that folding cannot part are compared exactly, pair by pair. That is a
 * bounded knapsack problem, hard in general, so it has a budget. */
#include "layout/overlap.h"

#include "layout/match.h"

#include <stdlib.h>

#define BOX_AXES 4
#define FOLD_LIMIT 8
#define STEP_BUDGET (INT64_C(1) << 22)

struct term {
    uint64_t stride;
    uint64_t last; /* the highest index */
};

/* The bytes at begin + [0, unit) + a multiple of each stride. */
struct box {
    uint64_t begin, unit;
    struct term axes[BOX_AXES]; /* by rising stride */
    int axis_count;
};

struct item {
    const struct segment *segment;
    uint64_t space; /* items of different spaces cannot meet */
    struct box whole, folded;
};

struct search {
    const kvf_layout *layout;
    int64_t budget;
    struct reason *reason;
};

/* Adds a term to a list in rising order of stride. */
static void insert_term(struct term *terms, int *count, struct term term)
{
    int i = (*count)++;
    for (; i > 0 && terms[i - 1].stride > term.stride; i--)
        terms[i] = terms[i - 1];
    terms[i] = term;
}

static struct box box_of(const struct segment *segment, uint64_t address)
{
    const struct term axes[BOX_AXES] = {
        {segment->element_stride, segment->elements - 1},
        {segment->head_stride, segment->heads - 1},
        {segment->row_stride, segment->rows_per_page - 1},
        {segment->page_stride, segment->pages - 1},
    };
    struct box box = {.begin = address + segment->offset, .unit = segment->element_size};
    for (int i = 0; i < BOX_AXES; i++)
        if (axes[i].last)
            insert_term(box.axes, &box.axis_count, axes[i]);
    return box;
}

static uint64_t box_end(const struct box *box)
{
    uint64_t end = box->begin + box->unit;
    for (int i = 0; i < box->axis_count; i++)
        end += box->axes[i].stride * box->axes[i].last;
    return end;
}

/* ---- The exact comparison ---- */

/* Whether multiples of the terms, plus up to `slack`, add up to `sum`. `most` is the largest
 * that they can. Also true once the budget is spent. */
// NOLINTNEXTLINE(misc-no-recursion): once for each term
static bool reaches(struct search *search, const struct term *terms, int count, uint64_t most,
                    uint64_t sum)
{
    if (--search->budget < 0 || !count)
        return true;
    struct term term = terms[count - 1];
    uint64_t rest = most - term.stride * term.last;
    uint64_t highest = min_u64(term.last, sum / term.stride);
    for (uint64_t i = sum > rest ? divide_up(sum - rest, term.stride) : 0; i <= highest; i++)
        if (reaches(search, terms, count - 1, rest, sum - i * term.stride))
            return true;
    return false;
}

/* A byte counted up from the start of `a` is one counted down from the end of `b` if the two
 * counts add up to the distance between those. */
static bool boxes_meet(struct search *search, const struct box *a, const struct box *b)
{
    uint64_t a_end = box_end(a), b_end = box_end(b);
    if (--search->budget < 0)
        return true;
    if (a_end <= b->begin || b_end <= a->begin)
        return false;
    struct term all[2 * BOX_AXES], terms[2 * BOX_AXES];
    int all_count = 0, count = 0;
    for (int i = 0; i < a->axis_count; i++)
        insert_term(all, &all_count, a->axes[i]);
    for (int i = 0; i < b->axis_count; i++)
        insert_term(all, &all_count, b->axes[i]);

    uint64_t slack = a->unit + b->unit - 2, sum = b_end - 1 - a->begin, divisor = 0;
    for (int i = 0; i < all_count; i++) {
        struct term *inner = count ? &terms[count - 1] : NULL;
        if (all[i].stride <= slack + 1)
            slack += all[i].stride * all[i].last;
        else if (inner && all[i].stride % inner->stride == 0 &&
                 all[i].stride / inner->stride <= inner->last + 1)
            inner->last += all[i].stride / inner->stride * all[i].last;
        else
            terms[count++] = all[i];
    }
    for (int i = 0; i < count; i++)
        divisor = gcd_u64(divisor, terms[i].stride);
    search->budget -= all_count;
    if (divisor && sum % divisor > slack)
        return false;
    return reaches(search, terms, count, (a_end - a->begin) + (b_end - b->begin) - 2, sum);
}

static int refuse_overlap(struct search *search, const struct segment *a, const struct segment *b)
{
    const char *pool = search->layout->pools[a->pool].name;
    if (search->budget < 0)
        return reject(search->reason,
                      SEGMENT_FORMAT ": the strides in pool \"%s\" are too tangled to rule out an "
                                     "overlap: segments that interleave should share their strides",
                      SEGMENT_NAME(a), pool);
    if (a == b)
        return reject(search->reason,
                      SEGMENT_FORMAT " overlaps itself: %" PRIu64 " pages, %u rows, %u heads and %u"
                                     " elements of %u bytes have strides %" PRIu64 ", %" PRIu64
                                     ", %" PRIu64 " and %" PRIu64,
                      SEGMENT_NAME(a), a->pages, a->rows_per_page, a->heads, a->elements,
                      a->element_size, a->page_stride, a->row_stride, a->head_stride,
                      a->element_stride);
    return reject(search->reason,
                  SEGMENT_FORMAT " at offset %" PRIu64 " overlaps " SEGMENT_FORMAT
                                 " at offset %" PRIu64 " in pool \"%s\": only different pools may "
                                 "share memory",
                  SEGMENT_NAME(a), a->offset, SEGMENT_NAME(b), b->offset, pool);
}

/* If two elements meet, then along the outermost axis in which they differ, the first slice meets
 * a later one. */
static int check_alone(struct search *search, const struct item *item)
{
    for (int axis = 0; axis < item->whole.axis_count; axis++) {
        struct box first = item->whole, later = item->whole;
        first.axis_count = axis;
        later.axis_count = axis + 1;
        later.begin += later.axes[axis].stride;
        later.axes[axis].last--;
        if (boxes_meet(search, &first, &later))
            return refuse_overlap(search, item->segment, item->segment);
    }
    return 0;
}

static int check_pairs(struct search *search, struct item *const *items, size_t count)
{
    /* Neighbours first, so that a plain mistake is found before the budget is spent. The last
     * item of a period is a neighbour of the first. */
    for (size_t distance = 1; distance <= count / 2; distance++)
        for (size_t i = 0; i < count; i++) {
            const struct item *a = items[i], *b = items[(i + distance) % count];
            if (boxes_meet(search, &a->whole, &b->whole))
                return refuse_overlap(search, a->segment, b->segment);
        }
    return 0;
}

/* ---- Folding ---- */

static int compare_items(const void *left, const void *right)
{
    const struct item *a = *(struct item *const *)left, *b = *(struct item *const *)right;
    if (a->space != b->space)
        return compare_u64(a->space, b->space);
    if (a->folded.begin != b->folded.begin)
        return compare_u64(a->folded.begin, b->folded.begin);
    return (a > b) - (a < b);
}

/* Takes every byte modulo the longest stride, so bytes that met still do. Fails if there is no
 * stride left, or if a box would straddle two periods. */
static bool fold(struct item *const *items, size_t count)
{
    uint64_t period = 0, origin = items[0]->folded.begin;
    for (size_t i = 0; i < count; i++) {
        const struct box *box = &items[i]->folded;
        if (box->axis_count)
            period = max_u64(period, box->axes[box->axis_count - 1].stride);
    }
    if (!period)
        return false;
    for (size_t i = 0; i < count; i++) {
        struct box *box = &items[i]->folded;
        box->axis_count -= box->axis_count && box->axes[box->axis_count - 1].stride == period;
        box->begin = (box->begin - origin) % period;
        if (box_end(box) > period)
            return false;
    }
    return true;
}

// NOLINTNEXTLINE(misc-no-recursion): at most FOLD_LIMIT deep
static int check_together(struct search *search, struct item **items, size_t count, int folds)
{
    qsort(items, count, sizeof(struct item *), compare_items);
    for (size_t first = 0, next; first < count; first = next) {
        uint64_t end = box_end(&items[first]->folded);
        for (next = first + 1; next < count && items[next]->space == items[first]->space &&
                               items[next]->folded.begin < end;
             next++)
            end = max_u64(end, box_end(&items[next]->folded));
        size_t crossing = next - first;
        if (crossing == 1)
            continue;
        int result = folds < FOLD_LIMIT && fold(items + first, crossing)
                         ? check_together(search, items + first, crossing, folds + 1)
                         : check_pairs(search, items + first, crossing);
        if (result)
            return result;
    }
    return 0;
}

int overlap_check(const kvf_layout *layout, const uint64_t *addresses, struct reason *reason)
{
    struct search search = {.layout = layout, .budget = STEP_BUDGET, .reason = reason};
    struct item *items = calloc(layout->segment_count, sizeof *items);
    struct item **order = calloc(layout->segment_count, sizeof(struct item *));
    int result = items && order ? 0 : refuse_memory(reason);
    for (uint32_t i = 0; i < layout->segment_count && !result; i++) {
        const struct segment *segment = &layout->segments[i];
        struct box box = box_of(segment, addresses ? addresses[segment->region] : 0);
        uint64_t space = (uint64_t)segment->pool << 32 | (addresses ? 0 : segment->region);
        items[i] = (struct item){.segment = segment, .space = space, .whole = box, .folded = box};
        order[i] = &items[i];
        result = check_alone(&search, &items[i]);
    }
    if (!result)
        result = check_together(&search, order, layout->segment_count, 0);
    free(order);
    free(items);
    return result;
}
