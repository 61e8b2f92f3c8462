/* Random layouts over real transports, against the oracle. */
#include "engine/rig.h"
#include "layout/oracle.h"

#include <stdlib.h>

struct side {
    kvf_engine *engines[SCENE_RANKS];
    kvf_transfer transfers[SCENE_RANKS];
};

static kvf_engine *open_rank(const struct scene_rank *rank, const kvf_config *config)
{
    kvf_region regions[SCENE_SEGMENTS];
    kvf_engine *engine;
    assert_ok(kvf_engine_open(config, &engine));
    for (uint32_t i = 0; i < rank->region_count; i++)
        assert_ok(kvf_region_register(engine, rank->regions[i].bytes, rank->regions[i].size, 0,
                                      &regions[i]));
    kvf_layout *layout = scene_layout(rank, regions);
    assert_ok(kvf_layout_register(engine, layout));
    kvf_layout_destroy(layout);
    return engine;
}

/* In two chunks, cut by rows or by layers. */
static void send_rank(struct random *random, kvf_engine *engine, kvf_span *spans, size_t count,
                      kvf_transfer *transfer)
{
    kvf_options more = {.struct_size = sizeof more, .flags = KVF_MORE};
    kvf_span first[SCENE_POOLS];
    for (size_t i = 0; i < count; i++) {
        kvf_span *rest = &spans[i];
        first[i] = *rest;
        if (random_one_in(random, 2))
            first[i].row_end = rest->row_begin =
                random_between(random, rest->row_begin, rest->row_end);
        else
            first[i].layer_end = rest->layer_begin = (uint32_t)random_between(
                random, max_u64(rest->layer_begin, 1), min_u64(rest->layer_end, 64));
    }
    assert_ok(kvf_send(engine, 1, first, count, &more, transfer));
    assert_ok(kvf_add_spans(engine, *transfer, spans, count, NULL));
}

static bool side_has_pool(const struct scene_rank *ranks, uint32_t count, const char *pool)
{
    for (uint32_t r = 0; r < count; r++)
        for (uint32_t s = 0; s < ranks[r].segment_count; s++)
            if (!strcmp(ranks[r].segments[s].pool, pool))
                return true;
    return false;
}

/* A request may name only pools that both sides publish. */
static size_t spans_of(const struct scene *scene, const struct scene_rank *rank, kvf_span *spans)
{
    size_t kept = 0;
    size_t count = scene_spans(scene, rank, spans);
    for (size_t i = 0; i < count; i++)
        if (side_has_pool(scene->senders, scene->sender_count, spans[i].pool) &&
            side_has_pool(scene->receivers, scene->receiver_count, spans[i].pool))
            spans[kept++] = spans[i];
    return kept;
}

static void move_scene(struct random *random, struct scene *scene, int transport)
{
    kvf_config configs[] = {config_for(transport, SENDER), config_for(transport, RECEIVER)};
    const char *addresses[SCENE_RANKS];
    kvf_span spans[SCENE_POOLS];
    struct side senders = {0};
    struct side receivers = {0};
    oracle_prepare(scene);
    for (uint32_t i = 0; i < scene->sender_count; i++) {
        senders.engines[i] = open_rank(&scene->senders[i], &configs[SENDER]);
        addresses[i] = kvf_engine_address(senders.engines[i]);
        send_rank(random, senders.engines[i], spans, spans_of(scene, &scene->senders[i], spans),
                  &senders.transfers[i]);
    }
    for (uint32_t i = 0; i < scene->receiver_count; i++) {
        kvf_engine *engine = open_rank(&scene->receivers[i], &configs[RECEIVER]);
        kvf_group group;
        receivers.engines[i] = engine;
        assert_ok(kvf_connect(engine, addresses, scene->sender_count, &group));
        assert_ok(kvf_recv(engine, group, 1, spans, spans_of(scene, &scene->receivers[i], spans),
                           NULL, &receivers.transfers[i]));
    }
    for (uint32_t i = 0; i < scene->receiver_count; i++) {
        finish(receivers.engines[i], receivers.transfers[i]);
        const char *wrong = oracle_check(scene, &scene->receivers[i]);
        ck_assert_msg(!wrong, "%s", wrong);
    }
    for (uint32_t i = 0; i < scene->sender_count; i++) {
        finish(senders.engines[i], senders.transfers[i]);
        kvf_engine_close(senders.engines[i]);
    }
    for (uint32_t i = 0; i < scene->receiver_count; i++)
        kvf_engine_close(receivers.engines[i]);
}

START_TEST(random_layouts_arrive_as_the_oracle_says)
{
    struct random random = {test_seed()};
    for (int left = runs_slowly() ? 3 : 25; left;) {
        struct scene *scene = scene_create(&random);
        if (scene->sender_count * scene->receiver_count <= (runs_slowly() ? 4 : 16)) {
            move_scene(&random, scene, _i);
            left--;
        }
        scene_destroy(scene);
    }
}
END_TEST

static void check_flat_copy(const struct scene *scene, const struct scene_rank *rank,
                            kvf_engine *engine, const kvf_span *span)
{
    const struct scene_pool *pool = scene->pools;
    while (strcmp(pool->name, span->pool) != 0)
        pool++;
    uint64_t size = 0;
    kvf_transfer transfer;
    assert_ok(kvf_span_bytes(engine, span, 1, &size));
    ck_assert_uint_eq(size, oracle_flatten(pool, rank, NULL));
    uint8_t *expected = malloc(size + 1);
    uint8_t *flat = malloc(size + 1);
    ck_assert(expected && flat);
    oracle_flatten(pool, rank, expected);
    assert_error(kvf_gather(engine, span, 1, flat, size + 1, NULL, &transfer), KVF_ERR_INVALID,
                 "the spans hold");
    for (int pass = 0; pass < 2; pass++) {
        assert_ok(kvf_gather(engine, span, 1, flat, size, NULL, &transfer));
        finish(engine, transfer);
        ck_assert(!memcmp(flat, expected, size));
        for (uint64_t i = 0; i < size; i++)
            expected[i] ^= (uint8_t)(i * 7 + 1);
        assert_ok(kvf_scatter(engine, span, 1, expected, size, NULL, &transfer));
        finish(engine, transfer);
    }
    free(expected);
    free(flat);
}

START_TEST(pages_go_to_and_from_a_flat_buffer_in_the_models_order)
{
    kvf_config config = config_for(0, SENDER);
    struct random random = {test_seed()};
    for (int round = 0; round < (runs_slowly() ? 3 : 40); round++) {
        kvf_span spans[SCENE_POOLS];
        struct scene *scene = scene_create(&random);
        oracle_prepare(scene);
        kvf_engine *engine = open_rank(&scene->senders[0], &config);
        for (size_t i = scene_spans(scene, &scene->senders[0], spans); i-- > 0;)
            check_flat_copy(scene, &scene->senders[0], engine, &spans[i]);
        kvf_engine_close(engine);
        scene_destroy(scene);
    }
}
END_TEST

TCase *scene_tests(void)
{
    TCase *tests = tcase_create("scenes");
    add_on_each_transport(tests, random_layouts_arrive_as_the_oracle_says);
    tcase_add_test(tests, pages_go_to_and_from_a_flat_buffer_in_the_models_order);
    return tests;
}
