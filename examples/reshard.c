/* Moves the KV cache of a Llama-3-8B prompt from two prefill processes to four decode processes,
 * which cut the heads differently and use other pages. Then it checks every element. */
#include <kvferry.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { LAYERS = 32, HEADS = 8, ELEMENTS = 128, ROWS = 16, TOKENS = 2048, PAGES = TOKENS / ROWS };
enum { SEGMENTS = 2 * LAYERS, PREFILL_TP = 2, DECODE_TP = 4, REQUESTS = 8 };

struct rank {
    kvf_engine *engine;
    uint32_t first_head, heads;
    uint16_t *cache; /* [layer][K or V][page][row][head][element] */
    int32_t pages[PAGES];
};

/* What the processes tell each other. A real deployment has a router for this. */
static struct board {
    char addresses[PREFILL_TP][64];
    double began[DECODE_TP], ended[DECODE_TP];
    pthread_barrier_t listening, connected, received;
} * board;

static void check(int result)
{
    if (result < 0) {
        fprintf(stderr, "%s: %s\n", kvf_error_name(result), kvf_last_error());
        exit(EXIT_FAILURE);
    }
}

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec / 1e9;
}

static void *map(size_t size, int sharing)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        perror("mmap");
        exit(EXIT_FAILURE);
    }
    madvise(memory, size, MADV_HUGEPAGE);
    return memory;
}

/* Registers what this rank holds, in terms of the whole model. */
static void open_rank(struct rank *self, uint32_t rank, uint32_t ranks)
{
    self->heads = HEADS / ranks;
    self->first_head = rank * self->heads;
    for (uint32_t i = 0; i < PAGES; i++)
        self->pages[i] = (int32_t)((i * (18 * ranks + 1) + rank) % PAGES);

    uint64_t head_size = ELEMENTS * sizeof(uint16_t), page_size = head_size * self->heads * ROWS;
    uint64_t size = page_size * PAGES * SEGMENTS;
    self->cache = map(size, MAP_PRIVATE);

    kvf_layout_config config = {sizeof config, .model = "llama-3-8b", .rank = rank, .ranks = ranks};
    kvf_region region;
    kvf_layout *layout;
    check(kvf_engine_open(NULL, &self->engine));
    check(kvf_region_register(self->engine, self->cache, size, 0, &region));
    check(kvf_layout_create(&config, &layout));
    for (uint32_t i = 0; i < SEGMENTS; i++) {
        kvf_segment segment = {
            .struct_size = sizeof segment,
            .layer = i / 2,
            .part = i % 2 ? "v" : "k",
            .format = "bfloat16",
            .region = region,
            .offset = page_size * PAGES * i,
            .pages = PAGES,
            .rows_per_page = ROWS,
            .page_stride = page_size,
            .row_stride = head_size * self->heads,
            .head_stride = head_size,
            .first_head = self->first_head,
            .heads = self->heads,
            .total_heads = HEADS,
            .elements = ELEMENTS,
            .element_size = sizeof(uint16_t),
        };
        check(kvf_layout_add(layout, &segment));
    }
    check(kvf_layout_register(self->engine, layout));
    kvf_layout_destroy(layout);
}

/* Gives each element a value that follows from its place in the model, and counts the changes. */
static size_t compute(const struct rank *self)
{
    size_t changes = 0, width = (size_t)self->heads * ELEMENTS;
    for (size_t segment = 0; segment < SEGMENTS; segment++)
        for (size_t token = 0; token < TOKENS; token++) {
            size_t row = (segment * PAGES + self->pages[token / ROWS]) * ROWS + token % ROWS;
            uint64_t place = ((segment * TOKENS + token) * HEADS + self->first_head) * ELEMENTS;
            for (size_t i = 0; i < width; i++) {
                uint16_t value = (uint16_t)((place + i) * UINT64_C(0x9e3779b97f4a7c15) >> 48);
                changes += self->cache[row * width + i] != value;
                self->cache[row * width + i] = value;
            }
        }
    return changes;
}

static int prefill(uint32_t rank)
{
    struct rank self;
    open_rank(&self, rank, PREFILL_TP);
    compute(&self);
    snprintf(board->addresses[rank], sizeof board->addresses[rank], "%s",
             kvf_engine_address(self.engine));
    pthread_barrier_wait(&board->listening);

    kvf_span span = {sizeof span, .pages = self.pages, .page_count = PAGES, .row_end = TOKENS};
    for (uint64_t room = 0; room <= REQUESTS; room++) {
        kvf_transfer transfer;
        check(kvf_send(self.engine, room, &span, 1, NULL, &transfer));
        check(kvf_wait(self.engine, transfer, -1));
        check(kvf_close(self.engine, transfer));
    }
    pthread_barrier_wait(&board->received);
    kvf_engine_close(self.engine);
    return EXIT_SUCCESS;
}

static int decode(uint32_t rank)
{
    struct rank self;
    open_rank(&self, rank, DECODE_TP);
    pthread_barrier_wait(&board->listening);
    const char *addresses[PREFILL_TP] = {board->addresses[0], board->addresses[1]};
    kvf_group group;
    check(kvf_connect(self.engine, addresses, PREFILL_TP, &group));

    /* Room 0 pays for connecting and for the first touch of the pages, so it is not timed. */
    kvf_span span = {sizeof span, .pages = self.pages, .page_count = PAGES, .row_end = TOKENS};
    kvf_transfer_info info = {.struct_size = sizeof info};
    for (uint64_t room = 0; room <= REQUESTS; room++) {
        kvf_transfer transfer;
        if (room == 1) {
            pthread_barrier_wait(&board->connected);
            board->began[rank] = now();
        }
        check(kvf_recv(self.engine, group, room, &span, 1, NULL, &transfer));
        check(kvf_wait(self.engine, transfer, -1));
        check(kvf_transfer_describe(self.engine, transfer, &info));
        check(kvf_close(self.engine, transfer));
    }
    board->ended[rank] = now();
    pthread_barrier_wait(&board->received);

    size_t wrong = compute(&self);
    printf("decode rank %u: heads %u to %u came over %s, %zu elements wrong\n", rank,
           self.first_head, self.first_head + self.heads - 1, info.transport, wrong);
    kvf_engine_close(self.engine);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(void)
{
    board = map(sizeof *board, MAP_SHARED);
    pthread_barrierattr_t shared;
    pthread_barrierattr_init(&shared);
    pthread_barrierattr_setpshared(&shared, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&board->listening, &shared, PREFILL_TP + DECODE_TP);
    pthread_barrier_init(&board->connected, &shared, DECODE_TP);
    pthread_barrier_init(&board->received, &shared, PREFILL_TP + DECODE_TP);

    for (uint32_t i = 0; i < PREFILL_TP + DECODE_TP; i++) {
        pid_t child = fork();
        if (child < 0) {
            perror("fork");
            return EXIT_FAILURE;
        }
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            return i < PREFILL_TP ? prefill(i) : decode(i - PREFILL_TP);
        }
    }
    for (int status; wait(&status) > 0;)
        if (status != 0)
            return EXIT_FAILURE;

    double began = board->began[0], ended = board->ended[0];
    for (int rank = 1; rank < DECODE_TP; rank++) {
        began = board->began[rank] < began ? board->began[rank] : began;
        ended = board->ended[rank] > ended ? board->ended[rank] : ended;
    }
    double bytes = 2.0 * SEGMENTS * TOKENS * HEADS * ELEMENTS, seconds = (ended - began) / REQUESTS;
    printf("Llama-3-8B, %d tokens, TP%d to TP%d: %.0f MiB in %.1f ms, %.1f GB/s, all correct\n",
           TOKENS, PREFILL_TP, DECODE_TP, bytes / (1 << 20), seconds * 1e3, bytes / seconds / 1e9);
    return EXIT_SUCCESS;
}
