#include "store/store.h"

#include <stdlib.h>

static void add_item(struct routes *routes, uint32_t seat, uint32_t item)
{
    if (routes->roster->seats[seat].reachable && routes->roster->seats[seat].member->group)
        put_bytes(&routes->seats[seat].items, &item, sizeof item);
}

int routes_plan(struct routes *routes, const struct batch *batch, uint32_t wanted,
                struct reason *reason)
{
    const kvf_store *store = batch->store;
    *routes = (struct routes){0};
    if (!store->cluster)
        return 0;
    if (!(routes->roster = roster_take(store->cluster)) ||
        !(routes->placements = calloc(batch->count + 1, sizeof *routes->placements)) ||
        !(routes->seats = calloc(routes->roster->count + 1, sizeof *routes->seats)))
        return refuse_memory(reason);
    for (uint32_t item = 0; item < batch->count; item++) {
        if (faults_code(&batch->faults, item))
            continue;
        struct placement *placement = &routes->placements[item];
        *placement = roster_place(routes->roster, &batch->keys[item], store->replicas,
                                  wanted == EVERY_NODE ? 0 : wanted);
        for (uint32_t i = 0; i < placement->count; i++)
            add_item(routes, placement->seats[i], item);
        for (uint32_t seat = 0; wanted == EVERY_NODE && seat < routes->roster->count; seat++)
            add_item(routes, seat, item);
    }
    for (size_t seat = 0; seat < routes->roster->count; seat++) {
        routes->seats[seat].exchange.member = routes->roster->seats[seat].member;
        if (routes->seats[seat].items.failed)
            return refuse_memory(reason);
    }
    return 0;
}

size_t routes_count(const struct routes *routes)
{
    return routes->seats ? routes->roster->count : 0;
}

void routes_destroy(struct routes *routes)
{
    for (size_t seat = 0; seat < routes_count(routes); seat++) {
        exchange_destroy(&routes->seats[seat].exchange);
        buffer_free(&routes->seats[seat].items);
    }
    free(routes->seats);
    free(routes->placements);
    roster_free(routes->roster);
}

void route_put_keys(struct route *route, const struct batch *batch)
{
    size_t count = COUNT_IN(&route->items, uint32_t);
    put_u32(&route->exchange.request, (uint32_t)count);
    for (size_t i = 0; i < count; i++) {
        const struct key *key = &batch->keys[ITEMS_OF(&route->items, uint32_t)[i]];
        put_blob(&route->exchange.request, key->bytes, key->size);
    }
}
