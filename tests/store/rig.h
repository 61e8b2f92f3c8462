/* What the store's C tests and fuzz targets share. */
#pragma once

#include "base/util.h"
#include "kvferry_store.h"

struct folder {
    char path[256];
};

/* In memory if `quick` and the system has such a place. Aborts on failure. */
struct folder folder_make(bool quick);
void folder_remove(const struct folder *folder);
int folder_open_file(const struct folder *folder, const char *name, int flags);

/* These give the key's error, or the call's. */
int put_one(kvf_store *store, const char *key, const void *bytes, uint64_t size);
int get_one(kvf_store *store, const char *key, void *bytes, uint64_t capacity, uint64_t *size);
int remove_one(kvf_store *store, const char *key);
uint64_t stat_of(kvf_store *store, const char *name);

/* A value that begins with its version, from which its size and every byte follow. */
#define LARGEST_VERSION (96 * KIB)
uint64_t version_fill(uint64_t version, uint8_t *bytes);
/* The version, or 0 if the bytes are none. */
uint64_t version_of(const uint8_t *bytes, uint64_t size);
