/* Little-endian bytes, written to a growing buffer and read with bounds checks.
 * Both remember a failure, so a caller checks once, at the end. */
#pragma once

#include "base/util.h"

/* Zeroed is empty. */
struct buffer {
    uint8_t *data;
    size_t size, capacity;
    bool failed; /* an allocation failed, and later writes do nothing */
};

/* Makes room for `size` more bytes and returns where they go, or NULL. Leaves `size` alone. */
uint8_t *buffer_reserve(struct buffer *buffer, size_t size);
void buffer_drop_front(struct buffer *buffer, size_t size);
void buffer_free(struct buffer *buffer);

void put_bytes(struct buffer *buffer, const void *bytes, size_t size);
void put_u8(struct buffer *buffer, uint8_t value);
void put_u32(struct buffer *buffer, uint32_t value);
void put_u64(struct buffer *buffer, uint64_t value);
void put_blob(struct buffer *buffer, const void *bytes, size_t size); /* a u32 size, then bytes */
void put_text(struct buffer *buffer, const char *text);               /* a blob with no NUL */
/* A blob whose size is not known yet: write its bytes between these two. */
size_t blob_begin(struct buffer *buffer);
void blob_end(struct buffer *buffer, size_t begin);

struct reader {
    const uint8_t *data;
    size_t size; /* what is left */
    bool failed; /* a read went past the end or found nonsense, and later reads give zero */
};

static inline struct reader reader_of(const void *data, size_t size)
{
    return (struct reader){.data = data, .size = size};
}

/* Whether all was read, and nothing more. */
static inline bool reader_done(const struct reader *reader)
{
    return !reader->failed && reader->size == 0;
}

const uint8_t *get_bytes(struct reader *reader, size_t size); /* NULL on failure */
uint8_t get_u8(struct reader *reader);
uint32_t get_u32(struct reader *reader);
uint64_t get_u64(struct reader *reader);
struct reader get_blob(struct reader *reader);
/* Fails on text that has a NUL or does not fit. */
void get_text(struct reader *reader, char *text, size_t capacity);
/* Reads a count, and fails if it is over `limit` or that many items cannot follow. */
uint32_t get_count(struct reader *reader, uint32_t limit, size_t least_item_size);
