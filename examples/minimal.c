/* Register, transfer, poll: moves 40 tokens between two engines in one process.
 *
 *     cc minimal.c $(pkg-config --cflags --libs kvferry) && ./a.out
 */
#include <kvferry.h>
#include <stdio.h>
#include <stdlib.h>

enum { PAGES = 8, ROWS = 16, HEADS = 4, ELEMENTS = 64, TOKENS = 40, ROOM = 7 };

typedef float page[ROWS][HEADS][ELEMENTS];
static page prefill_cache[PAGES], decode_cache[PAGES];

static void check(int result)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", kvf_error_name(result), kvf_last_error());
        exit(EXIT_FAILURE);
    }
}

/* Each rank says once what it holds. */
static kvf_engine *open_rank(page *cache)
{
    kvf_layout_config config = {.struct_size = sizeof config, .model = "example"};
    kvf_segment keys = {
        .struct_size = sizeof keys,
        .layer = 0,
        .part = "k",
        .format = "float32",
        .pages = PAGES,
        .rows_per_page = ROWS,
        .heads = HEADS,
        .total_heads = HEADS,
        .elements = ELEMENTS,
        .element_size = sizeof(float),
        .page_stride = sizeof cache[0],
        .row_stride = sizeof cache[0][0],
        .head_stride = sizeof cache[0][0][0],
    };
    kvf_engine *engine;
    kvf_layout *layout;
    check(kvf_engine_open(NULL, &engine));
    check(kvf_region_register(engine, cache, PAGES * sizeof(page), 0, &keys.region));
    check(kvf_layout_create(&config, &layout));
    check(kvf_layout_add(layout, &keys));
    check(kvf_layout_register(engine, layout));
    kvf_layout_destroy(layout);
    return engine;
}

int main(void)
{
    kvf_engine *prefill = open_rank(prefill_cache);
    kvf_engine *decode = open_rank(decode_cache);
    const char *address = kvf_engine_address(prefill);
    kvf_group group;
    check(kvf_connect(decode, &address, 1, &group));

    /* A request names a room, and each side's own pages. */
    int32_t from[] = {5, 2, 7}, to[] = {1, 6, 0};
    prefill_cache[from[2]][3][0][0] = 42;
    kvf_span span = {.struct_size = sizeof span, .page_count = 3, .row_end = TOKENS};
    kvf_transfer sending, receiving;
    span.pages = from;
    check(kvf_send(prefill, ROOM, &span, 1, NULL, &sending));
    span.pages = to;
    check(kvf_recv(decode, group, ROOM, &span, 1, NULL, &receiving));

    /* A scheduler would call kvf_poll() instead, which never blocks. */
    check(kvf_wait(decode, receiving, -1));
    check(kvf_wait(prefill, sending, -1));
    check(kvf_close(decode, receiving));
    check(kvf_close(prefill, sending));
    kvf_engine_close(decode);
    kvf_engine_close(prefill);

    float arrived = decode_cache[to[2]][3][0][0];
    printf("token 35 arrived as %g\n", arrived);
    return arrived == 42 ? EXIT_SUCCESS : EXIT_FAILURE;
}
