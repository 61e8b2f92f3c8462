/* Notices and requests that wait for the application, and its replies on their way out. */
#include "room/link.h"

#include <stdlib.h>
#include <string.h>

#define LETTER_BYTES_LIMIT (256 * MIB)

struct letter {
    struct list node;
    uint64_t id; /* ours; 0 in a farewell */
    uint64_t link, their_id;
    uint64_t size;
    uint8_t bytes[];
};

static struct letter *letter_make(struct core *core, uint64_t link, uint64_t their_id,
                                  struct reader bytes)
{
    struct letter *letter = malloc(sizeof *letter + bytes.size);
    if (!letter)
        return NULL;
    *letter = (struct letter){.link = link, .their_id = their_id, .size = bytes.size};
    if (bytes.size)
        memcpy(letter->bytes, bytes.data, bytes.size);
    core->letter_count++;
    core->letter_bytes += letter->size;
    return letter;
}

static void letter_free(struct core *core, struct letter *letter)
{
    core->letter_count--;
    core->letter_bytes -= letter->size;
    free(letter);
}

static int post(struct core *core, struct list *queue, const struct link *link,
                const struct message *message, struct reason *reason)
{
    if (core->letter_count >= (uint64_t)core->settings.max_transfers + core->accepted ||
        core->letter_bytes + message->body.size > LETTER_BYTES_LIMIT)
        return refuse(reason, KVF_ERR_BUSY, "it has too many notices and requests unread");
    struct letter *letter = letter_make(core, link->id, message->id, message->body);
    if (!letter)
        return refuse_memory(reason);
    letter->id = core_new_id(core);
    list_append(queue, &letter->node);
    core->news = true;
    return 0;
}

int hear_finish(struct core *core, struct link *link, const struct message *message,
                struct reason *reason)
{
    if (message->body.size > KVF_MAX_NOTICE)
        return refuse_message(reason, message, "is too long");
    if ((message->flags & FINISH_FLUSH && core->io->flush(core->settings.owner, reason)) ||
        (message->body.size && post(core, &core->notices, link, message, reason)))
        link_say_failed(core, link, message->id, reason);
    else
        link_say(core, link, &(struct message){.type = MESSAGE_REPLY, .id = message->id});
    return 0;
}

int hear_call(struct core *core, struct link *link, const struct message *message,
              struct reason *reason)
{
    if (message->body.size > KVF_MAX_CALL)
        return refuse_message(reason, message, "is too long");
    /* Made now, so that telling of the link's end cannot fail. */
    if (!link->farewell && !(link->farewell = letter_make(core, link->id, 0, reader_of(NULL, 0))))
        return refuse_memory(reason);
    if (post(core, &core->requests, link, message, reason))
        link_say_failed(core, link, message->id, reason);
    return 0;
}

void letters_lose_link(struct core *core, struct link *link)
{
    if (!link->farewell)
        return;
    list_append(&core->requests, &link->farewell->node);
    link->farewell = NULL;
    core->news = true;
}

static int refuse_empty(const struct core *core, const char *what, struct reason *reason)
{
    if (core_check_open(core, reason))
        return reason->code;
    return refuse(reason, KVF_ERR_PENDING, "no %s has come", what);
}

int core_notice_take(struct core *core, void *notice, struct reason *reason)
{
    if (list_empty(&core->notices))
        return refuse_empty(core, "notice", reason);
    struct letter *letter = LIST_POP(&core->notices, struct letter, node);
    int size = (int)letter->size;
    memcpy(notice, letter->bytes, letter->size);
    letter_free(core, letter);
    return size;
}

int core_request_take(struct core *core, kvf_request *request, struct reason *reason)
{
    if (list_empty(&core->requests) || core->stopping)
        return refuse_empty(core, "request", reason);
    struct letter *letter = CONTAINER_OF(core->requests.next, struct letter, node);
    if (letter->id && !map_put(&core->open_requests, letter->id, letter))
        return refuse_memory(reason);
    list_pop(&core->requests);
    *request = (kvf_request){.id = letter->id,
                             .peer = letter->link,
                             .bytes = letter->id ? letter->bytes : NULL,
                             .size = letter->size};
    if (!letter->id)
        letter_free(core, letter);
    return 0;
}

int core_reply(struct core *core, uint64_t id, const void *reply, uint64_t size,
               struct reason *reason)
{
    struct letter *request = map_get(&core->open_requests, id);
    if (!request)
        return refuse(reason, KVF_ERR_STALE, "request %" PRIu64 " is not waiting for a reply", id);
    struct letter *letter =
        letter_make(core, request->link, request->their_id, reader_of(reply, size));
    if (!letter)
        return refuse_memory(reason);
    list_append(&core->replies, &letter->node);
    map_remove(&core->open_requests, id);
    letter_free(core, request);
    return 0;
}

void letters_send_replies(struct core *core)
{
    while (!list_empty(&core->replies)) {
        struct letter *letter = LIST_POP(&core->replies, struct letter, node);
        struct link *link = map_get(&core->links_by_id, letter->link);
        if (link)
            link_say(core, link,
                     &(struct message){.type = MESSAGE_REPLY,
                                       .id = letter->their_id,
                                       .body = reader_of(letter->bytes, letter->size)});
        letter_free(core, letter);
    }
}

void letters_free(struct core *core)
{
    struct letter *letter;
    list_splice(&core->notices, &core->requests);
    list_splice(&core->notices, &core->replies);
    while (!list_empty(&core->notices))
        free(LIST_POP(&core->notices, struct letter, node));
    for (size_t cursor = 0; (letter = map_next(&core->open_requests, &cursor));)
        free(letter);
    map_free(&core->open_requests);
}
