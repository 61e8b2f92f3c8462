/* What a server does for each verb of store/protocol.h. Every number in a request is checked. */
#include "store/server_state.h"

#include "kvferry_store.h"
#include "store/format.h"
#include "store/stats.h"
#include "system/clock.h"

#include <stdlib.h>

#define LONGEST (KVF_MAX_LEASE * SECOND)
#define STAGE_TIME (30 * SECOND)
#define UPLOAD_TIME (30 * SECOND) /* between two parts */
#define FLUSH_WAIT (100 * MILLISECOND)

static int check_fields(const struct visit *visit, struct reason *reason)
{
    return reader_done(&visit->fields)
               ? 0
               : refuse(reason, KVF_ERR_PROTOCOL, "the request makes no sense");
}

static struct key get_key(struct visit *visit)
{
    struct reader bytes = get_blob(&visit->fields);
    visit->fields.failed |= bytes.size > KVF_MAX_KEY;
    return (struct key){visit->key.name, bytes.data, visit->key.name_size, (uint32_t)bytes.size};
}

static int get_keys(struct visit *visit, struct key **keys, size_t *count, struct reason *reason)
{
    *count = get_count(&visit->fields, MESSAGE_KEYS, sizeof(uint32_t));
    if (!(*keys = calloc(*count + 1, sizeof **keys)))
        return refuse_memory(reason);
    for (size_t i = 0; i < *count; i++)
        (*keys)[i] = get_key(visit);
    return check_fields(visit, reason);
}

static void put_finding(const struct visit *visit, const struct finding *finding, size_t *budget)
{
    struct buffer *reply = visit->reply;
    put_u8(reply, !finding->found ? PLACE_NONE : finding->memory ? PLACE_MEMORY : PLACE_DISK);
    if (!finding->found)
        return;
    put_u64(reply, finding->size);
    put_stamp(reply, finding->stamp);
    size_t count = *budget && finding->memory ? finding->memory->count : 0;
    count = count <= *budget ? count : 0;
    *budget -= count;
    put_u32(reply, (uint32_t)count);
    for (size_t i = 0; i < count; i++) {
        put_u64(reply, (uintptr_t)visit->server->arena + finding->memory->items[i].offset);
        put_u64(reply, finding->memory->items[i].size);
    }
}

static int serve_look_up(struct visit *visit, struct reason *reason)
{
    struct node *node = visit->server->node;
    uint64_t duration = min_u64(get_u64(&visit->fields), LONGEST);
    uint64_t lease = 0;
    struct key *keys;
    size_t count;
    int result = get_keys(visit, &keys, &count, reason);
    struct finding *findings = calloc(count + 1, sizeof *findings);
    if (!result && !findings)
        result = refuse_memory(reason);
    if (!result && duration)
        result = node_lease(node, keys, count, visit->peer, duration, findings, &lease, reason);
    else if (!result)
        node_find(node, keys, count, findings);
    size_t budget = lease ? MESSAGE_EXTENTS : 0;
    put_u64(visit->reply, lease);
    for (size_t i = 0; !result && i < count; i++)
        put_finding(visit, &findings[i], &budget);
    if (lease)
        node_let_go(node, lease);
    free(findings);
    free(keys);
    return result;
}

static struct stage *take_stage(struct server *server, uint64_t peer)
{
    uint64_t now = clock_now();
    struct stage *taken = NULL;
    pthread_mutex_lock(&server->lock);
    for (struct stage *stage = server->stages; !taken && stage < server->stages + STAGES; stage++)
        if (!stage->token || stage->deadline <= now) {
            *stage = (struct stage){++server->last_token, peer, NEVER};
            taken = stage;
        }
    pthread_mutex_unlock(&server->lock);
    return taken;
}

/* Lays the ranges end to end. Neighbours of one value share an item, and so their reads. */
static void get_ranges(struct visit *visit, struct piece *pieces, uint32_t count, char *bytes)
{
    uint64_t used = 0;
    for (uint32_t i = 0; i < count; i++) {
        struct piece *piece = &pieces[i];
        piece->slot = get_u32(&visit->fields);
        piece->offset = get_u64(&visit->fields);
        piece->size = get_u64(&visit->fields);
        piece->item = i && piece[-1].slot == piece->slot ? piece[-1].item : i;
        piece->address = bytes + used;
        visit->fields.failed |= !piece->size || !fits_in(used, piece->size, STAGE_SIZE);
        used += visit->fields.failed ? 0 : piece->size;
    }
}

static int fill_stage(struct visit *visit, char *bytes, struct reason *reason)
{
    struct server *server = visit->server;
    uint64_t lease = get_u64(&visit->fields);
    uint32_t count = get_count(&visit->fields, MESSAGE_RANGES, 20);
    struct copier copier = {
        NULL, &(struct deadline){NEVER, NULL, &server->stopped}, TO_PIECES, false, {0}};
    struct faults faults;
    int result = faults_init(&faults, count, reason);
    struct piece *pieces = calloc(count + 1, sizeof *pieces);
    if (!pieces)
        result = refuse_memory(reason);
    if (!result) {
        get_ranges(visit, pieces, count, bytes);
        result = check_fields(visit, reason);
    }
    if (!result)
        result =
            node_read(server->node, lease, visit->peer, pieces, count, &copier, &faults, reason);
    for (uint32_t i = 0; !result && i < count; i++)
        put_fault(visit->reply, faults_code(&faults, pieces[i].item),
                  faults_text(&faults, pieces[i].item));
    faults_destroy(&faults);
    free(pieces);
    return result;
}

static int serve_stage(struct visit *visit, struct reason *reason)
{
    struct server *server = visit->server;
    struct stage *stage = take_stage(server, visit->peer);
    if (!stage)
        return refuse(reason, KVF_ERR_BUSY, "every stage is in use");
    char *bytes = server->staging + (size_t)(stage - server->stages) * STAGE_SIZE;
    put_u64(visit->reply, stage->token);
    put_u64(visit->reply, (uintptr_t)bytes);
    int result = fill_stage(visit, bytes, reason);
    pthread_mutex_lock(&server->lock);
    stage->deadline = result ? 0 : clock_now() + STAGE_TIME;
    pthread_mutex_unlock(&server->lock);
    return result;
}

/* Returns whether it was still the peer's. */
static bool free_stage(struct server *server, uint64_t token, uint64_t peer)
{
    bool stood = false;
    pthread_mutex_lock(&server->lock);
    for (struct stage *stage = server->stages; stage < server->stages + STAGES; stage++)
        if (stage->token == token && stage->peer == peer && stage->deadline != NEVER) {
            stage->token = 0;
            stood = true;
        }
    pthread_mutex_unlock(&server->lock);
    return stood;
}

static int serve_confirm(struct visit *visit, struct reason *reason)
{
    struct server *server = visit->server;
    uint64_t lease = get_u64(&visit->fields);
    uint64_t token = get_u64(&visit->fields);
    uint64_t duration = min_u64(get_u64(&visit->fields), LONGEST);
    bool ends = get_u8(&visit->fields);
    if (check_fields(visit, reason))
        return reason->code;
    int result = node_renew(server->node, lease, visit->peer, duration, reason);
    if (token && !free_stage(server, token, visit->peer))
        result = refuse(reason, KVF_ERR_EXPIRED, "lease expired: the reader paused for too long");
    if (ends)
        node_release(server->node, lease, visit->peer);
    return result;
}

/* Takes the upload out of the list, so that it is this thread's alone. */
static bool resume_upload(struct server *server, struct upload *wanted)
{
    struct upload *found = NULL;
    pthread_mutex_lock(&server->lock);
    LIST_EACH (struct upload, upload, &server->uploads, node)
        if (upload->peer == wanted->peer && !stamp_compare(upload->stamp, wanted->stamp) &&
            upload->size == wanted->size && upload->filled == wanted->filled)
            found = upload;
    if (found)
        list_remove(&found->node);
    pthread_mutex_unlock(&server->lock);
    wanted->draft = found ? found->draft : NULL;
    free(found);
    return wanted->draft != NULL;
}

static int park_upload(struct server *server, const struct upload *upload, struct reason *reason)
{
    struct upload *parked = malloc(sizeof *parked);
    if (!parked)
        return refuse_memory(reason);
    *parked = *upload;
    parked->deadline = clock_now() + UPLOAD_TIME;
    pthread_mutex_lock(&server->lock);
    list_append(&server->uploads, &parked->node);
    pthread_mutex_unlock(&server->lock);
    return 0;
}

static int put_part(struct visit *visit, const struct deadline *deadline, struct reason *reason)
{
    struct server *server = visit->server;
    struct key key = get_key(visit);
    struct upload upload = {.peer = visit->peer, .stamp = get_stamp(&visit->fields)};
    upload.size = get_u64(&visit->fields);
    upload.filled = get_u64(&visit->fields);
    struct reader bytes = get_blob(&visit->fields);
    struct piece piece = {
        .address = (char *)bytes.data, .offset = upload.filled, .size = bytes.size};
    bool last = piece.size == upload.size - piece.offset;
    if (visit->fields.failed || !fits_in(piece.offset, piece.size, upload.size) ||
        (!last && (!piece.size || piece.size % CHECKED_BLOCK)))
        return refuse(reason, KVF_ERR_PROTOCOL, "the request makes no sense");
    if (piece.offset && !resume_upload(server, &upload))
        return refuse(reason, KVF_ERR_EXPIRED, "the put paused for too long, and was dropped");
    if (!piece.offset && node_reserve(server->node, &key, upload.stamp, upload.size, deadline,
                                      &upload.draft, reason))
        return reason->code;

    struct copier copier = {NULL, deadline, FROM_PIECES, false, {0}};
    int result = node_write(server->node, upload.draft, &piece, piece.size > 0, &copier, reason);
    if (!result && last)
        return node_commit(server->node, upload.draft, reason);
    upload.filled += piece.size;
    if (!result)
        result = park_upload(server, &upload, reason);
    if (result)
        node_discard(server->node, upload.draft);
    return result;
}

static int serve_put(struct visit *visit, struct reason *reason)
{
    struct deadline deadline = {clock_now() + min_u64(get_u64(&visit->fields), LONGEST), NULL,
                                &visit->server->stopped};
    for (uint32_t count = get_count(&visit->fields, MESSAGE_KEYS, 40); count; count--) {
        int result = put_part(visit, &deadline, reason);
        put_fault(visit->reply, result, reason->text);
    }
    return check_fields(visit, reason);
}

static int serve_remove(struct visit *visit, struct reason *reason)
{
    struct key *keys;
    size_t count;
    int result = get_keys(visit, &keys, &count, reason);
    for (size_t i = 0; !result && i < count; i++)
        put_u8(visit->reply, node_remove(visit->server->node, &keys[i]));
    free(keys);
    return result;
}

static int serve_clear(struct visit *visit, struct reason *reason)
{
    if (check_fields(visit, reason))
        return reason->code;
    return node_clear(visit->server->node, &visit->key, reason);
}

static int serve_flush(struct visit *visit, struct reason *reason)
{
    struct server *server = visit->server;
    uint64_t incarnation = get_u64(&visit->fields);
    struct flush flush = {.change = get_u64(&visit->fields)};
    flush.failures = get_u64(&visit->fields);
    if (check_fields(visit, reason))
        return reason->code;
    if (incarnation != server->incarnation)
        flush = node_flush_begin(server->node);
    int result = node_flush_wait(server->node, flush, clock_now() + FLUSH_WAIT, reason);
    put_u8(visit->reply, !result);
    put_u64(visit->reply, flush.change);
    put_u64(visit->reply, flush.failures);
    return result == KVF_ERR_PENDING ? 0 : result;
}

static int serve_stats(struct visit *visit, struct reason *reason)
{
    uint32_t format = get_u32(&visit->fields);
    if (check_fields(visit, reason))
        return reason->code;
    struct node_stats stats = node_report(visit->server->node);
    size_t begin = blob_begin(visit->reply);
    stats_format(&stats, NULL, format == KVF_FORMAT_PROMETHEUS, visit->reply);
    blob_end(visit->reply, begin);
    return 0;
}

int serve_verb(struct visit *visit, uint8_t verb, struct reason *reason)
{
    static int (*const verbs[])(struct visit *, struct reason *) = {
        [VERB_LOOK_UP] = serve_look_up, [VERB_STAGE] = serve_stage,
        [VERB_CONFIRM] = serve_confirm, [VERB_PUT] = serve_put,
        [VERB_REMOVE] = serve_remove,   [VERB_CLEAR] = serve_clear,
        [VERB_FLUSH] = serve_flush,     [VERB_STATS] = serve_stats,
    };
    if (verb >= COUNT_OF(verbs) || !verbs[verb])
        return refuse(reason, KVF_ERR_PROTOCOL, "kvferry %s has no verb %u", KVF_VERSION, verb);
    return verbs[verb](visit, reason);
}
