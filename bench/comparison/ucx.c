/* UCX has no Python binding for one-sided transfers, so it gets the advantage of a loop in C: a put
 * or a get for each block, one flush, and a tagged message as the notification. */
#include <stdbool.h>
#include <stdlib.h>
#include <ucp/api/ucp.h>

struct peer {
    ucp_context_h context;
    ucp_worker_h worker;
    ucp_mem_h memory;
    ucp_ep_h endpoint;
    ucp_rkey_h key;
    size_t pending;
    bool failed;
};

struct card {
    ucp_address_t *address;
    size_t address_size;
    void *key;
    size_t key_size;
};

/* It lasts as long as the process. */
struct peer *peer_open(void *base, size_t size, struct card *card)
{
    struct peer *peer = calloc(1, sizeof *peer);
    ucp_params_t context = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                            .features = UCP_FEATURE_RMA | UCP_FEATURE_TAG};
    ucp_worker_params_t worker = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                  .thread_mode = UCS_THREAD_MODE_SINGLE};
    ucp_mem_map_params_t memory = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                 UCP_MEM_MAP_PARAM_FIELD_LENGTH,
                                   .address = base,
                                   .length = size};
    if (!peer || ucp_init(&context, NULL, &peer->context) ||
        ucp_worker_create(peer->context, &worker, &peer->worker) ||
        ucp_mem_map(peer->context, &memory, &peer->memory) ||
        ucp_rkey_pack(peer->context, peer->memory, &card->key, &card->key_size) ||
        ucp_worker_get_address(peer->worker, &card->address, &card->address_size)) {
        free(peer);
        return NULL;
    }
    return peer;
}

bool peer_join(struct peer *peer, const ucp_address_t *address, const void *key)
{
    ucp_ep_params_t endpoint = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS,
                                .address = address};
    return !ucp_ep_create(peer->worker, &endpoint, &peer->endpoint) &&
           !ucp_ep_rkey_unpack(peer->endpoint, key, &peer->key);
}

static bool await(struct peer *peer, ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return request == NULL;
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        ucp_worker_progress(peer->worker);
    ucp_request_free(request);
    return status == UCS_OK;
}

static void block_ended(void *request, ucs_status_t status, void *argument)
{
    struct peer *peer = argument;
    peer->failed |= status != UCS_OK;
    peer->pending--;
    ucp_request_free(request);
}

/* Returns once the bytes are where they were sent. `window` bounds the requests in flight. */
bool peer_move(struct peer *peer, bool write, char *const *ours, const uint64_t *theirs,
               size_t count, size_t size, size_t window)
{
    ucp_request_param_t options = {.op_attr_mask =
                                       UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                       UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FLAG_MULTI_SEND,
                                   .cb.send = block_ended,
                                   .user_data = peer,
                                   .memh = peer->memory};
    for (size_t i = 0; i < count; i++) {
        ucs_status_ptr_t request =
            write ? ucp_put_nbx(peer->endpoint, ours[i], size, theirs[i], peer->key, &options)
                  : ucp_get_nbx(peer->endpoint, ours[i], size, theirs[i], peer->key, &options);
        peer->failed |= UCS_PTR_IS_ERR(request);
        peer->pending += UCS_PTR_IS_PTR(request);
        while (peer->pending >= window)
            ucp_worker_progress(peer->worker);
    }
    if (write && !await(peer, ucp_ep_flush_nbx(peer->endpoint, &(ucp_request_param_t){0})))
        return false;
    while (peer->pending)
        ucp_worker_progress(peer->worker);
    return !peer->failed;
}

bool peer_notify(struct peer *peer)
{
    return await(peer, ucp_tag_send_nbx(peer->endpoint, NULL, 0, 0, &(ucp_request_param_t){0}));
}

/* The passive side drives its worker meanwhile, which UCX needs on every path but a NIC's. */
bool peer_await_notice(struct peer *peer)
{
    return await(peer, ucp_tag_recv_nbx(peer->worker, NULL, 0, 0, 0, &(ucp_request_param_t){0}));
}

void peer_progress(struct peer *peer)
{
    ucp_worker_progress(peer->worker);
}
