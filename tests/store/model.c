/* Threads that each own some keys, and so know what those must hold, share tiers that are too small
 * for them, and read each other's keys under leases that run out. */
#include "store/cases.h"

#include <pthread.h>
#include <stdio.h>

#define THREADS 4
#define KEYS 16 /* of each */
#define TURNS 400

struct worker {
    pthread_t thread;
    kvf_store *store;
    struct random random;
    int number;
    uint64_t versions[KEYS]; /* 0 if it was removed */
    uint64_t hits;
    uint8_t bytes[LARGEST_VERSION];
};

struct name {
    char text[32];
};

static struct name name_of(uint64_t worker, uint64_t key)
{
    struct name name;
    (void)snprintf(name.text, sizeof name.text, "%u.%u", (unsigned)worker, (unsigned)key);
    return name;
}

static void check_key(struct worker *worker, uint64_t key)
{
    uint64_t size;
    int result = get_one(worker->store, name_of(worker->number, key).text, worker->bytes,
                         LARGEST_VERSION, &size);
    if (result == KVF_ERR_MISSING)
        return;
    ck_assert_msg(!result, "%s", kvf_last_error());
    ck_assert_uint_ne(worker->versions[key], 0);
    ck_assert_uint_eq(version_of(worker->bytes, size), worker->versions[key]);
    worker->hits++;
}

/* In two parts, with the others at work in between. */
static void read_anothers_key(struct worker *worker)
{
    struct random *random = &worker->random;
    struct name name = name_of(random_below(random, THREADS), random_below(random, KEYS));
    kvf_buffer buffer = {.address = worker->bytes};
    kvf_item item = {name.text, strlen(name.text), &buffer, 1};
    kvf_store_options options = {sizeof options, .lease = random_one_in(random, 2) ? 600 : 3e-4};
    kvf_result found;
    kvf_result read;
    kvf_session session;
    kvf_job job;
    ck_assert_int_ge(kvf_session_open(worker->store, &item, 1, &found, &options, &session), 0);
    buffer.size = found.size / 3;
    int failures = kvf_session_read(worker->store, session, &item, 1, &read, NULL, NULL);
    buffer =
        (kvf_buffer){worker->bytes + buffer.size, found.size - buffer.size, .offset = buffer.size};
    OK(kvf_session_read(worker->store, session, &item, 1, &read, NULL, &job));
    OK(kvf_session_close(worker->store, session));
    failures += kvf_job_wait(worker->store, job, -1);
    OK(kvf_job_close(worker->store, job));
    if (!failures)
        ck_assert_uint_ne(version_of(worker->bytes, found.size), 0);
    else if (found.error || options.lease > 1)
        ck_assert_int_eq(found.error, KVF_ERR_MISSING);
    else
        ck_assert_int_eq(read.error, KVF_ERR_EXPIRED);
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    for (int turn = 0; turn < TURNS; turn++) {
        uint64_t key = random_below(&worker->random, KEYS);
        uint64_t choice = random_below(&worker->random, 40);
        struct name name = name_of(worker->number, key);
        if (choice < 15) {
            uint64_t version = random_next(&worker->random) | 1;
            int result = put_one(worker->store, name.text, worker->bytes,
                                 version_fill(version, worker->bytes));
            ck_assert_msg(!result || result == KVF_ERR_BUSY, "%s", kvf_last_error());
            worker->versions[key] = result ? worker->versions[key] : version;
        } else if (choice < 18) {
            int result = remove_one(worker->store, name.text);
            ck_assert(!result || result == KVF_ERR_MISSING);
            worker->versions[key] = 0;
        } else if (choice < 19) {
            OK(kvf_store_flush(worker->store, NULL, NULL));
        } else if (choice < 30) {
            check_key(worker, key);
        } else {
            read_anothers_key(worker);
        }
    }
    return NULL;
}

static void run_workers(struct worker *workers, kvf_store *store)
{
    for (int i = 0; i < THREADS; i++) {
        workers[i] =
            (struct worker){.store = store, .random = {test_seed() + i * GIB}, .number = i};
        ck_assert_int_eq(pthread_create(&workers[i].thread, NULL, work, &workers[i]), 0);
    }
    for (int i = 0; i < THREADS; i++) {
        pthread_join(workers[i].thread, NULL);
        ck_assert_uint_gt(workers[i].hits, 0);
    }
}

static const struct {
    uint64_t memory, disk;
    const char *transport; /* NULL: embedded */
} shapes[] = {
    {MIB, 0, NULL},
    {512 * KIB, 1536 * KIB, NULL},
    {64 * KIB, 1536 * KIB, NULL},
    {512 * KIB, 1536 * KIB, "shm"},
    {512 * KIB, 1536 * KIB, "tcp"},
};

START_TEST(a_key_holds_its_latest_put_or_nothing_whatever_other_threads_do)
{
    static struct worker workers[THREADS];
    struct folder folder = folder_make(true);
    kvf_engine *engines[2] = {NULL, NULL};
    kvf_store *node = NULL;
    kvf_store *client = NULL;
    for (int i = 0; i < 2 && shapes[_i].transport; i++)
        OK(kvf_engine_open(&(kvf_config){sizeof(kvf_config), .transport = shapes[_i].transport,
                                         .peer_timeout = 100},
                           &engines[i]));
    kvf_store_config config = {
        sizeof config,       engines[0] ? KVF_STORE_SERVE : 0,     "model",
        shapes[_i].memory,   shapes[_i].disk ? folder.path : NULL, shapes[_i].disk,
        .engine = engines[0]};
    OK(kvf_store_open(&config, &node));
    const char *address = engines[0] ? kvf_engine_address(engines[0]) : NULL;
    if (address)
        OK(kvf_store_open(&(kvf_store_config){sizeof config, .name = "model", .engine = engines[1],
                                              .nodes = &address, .node_count = 1},
                          &client));
    run_workers(workers, client ? client : node);
    ck_assert_uint_gt(stat_of(node, shapes[_i].disk ? "disk_evictions" : "memory_evictions"), 0);
    ck_assert_uint_eq(stat_of(node, "damaged"), 0);
    kvf_store_close(client);
    kvf_store_close(node);

    OK(kvf_store_open(&config, &node));
    for (int i = 0; i < THREADS * KEYS; i++) {
        workers[i / KEYS].store = node;
        check_key(&workers[i / KEYS], i % KEYS);
    }
    OK(kvf_store_clear(node, NULL));
    ck_assert_uint_eq(stat_of(node, "damaged") + stat_of(node, "keys"), 0);
    kvf_store_close(node);
    kvf_engine_close(engines[0]);
    kvf_engine_close(engines[1]);
    folder_remove(&folder);
}
END_TEST

TCase *model_cases(void)
{
    TCase *cases = tcase_create("model");
    tcase_add_loop_test(cases, a_key_holds_its_latest_put_or_nothing_whatever_other_threads_do, 0,
                        COUNT_OF(shapes));
    return cases;
}
