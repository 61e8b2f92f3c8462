#include "transport/rdma/rdma.h"

#include <errno.h>
#include <string.h>
#include <sys/eventfd.h>
#include <unistd.h>

static void stop_rails(struct rdma *rdma, const struct port *port, const char *why)
{
    LIST_EACH (struct bundle, bundle, &rdma->bundles, node)
        for (struct rail *rail = bundle->rails; rail < bundle->rails + bundle->rail_count; rail++)
            if (rail_port(rail) == port)
                rail_stop(rail, KVF_ERR_LINK, "%s", why);
}

static bool same_address(const struct port_address *a, const struct port_address *b)
{
    return memcmp(a->gid.bytes, b->gid.bytes, sizeof a->gid.bytes) == 0 &&
           a->gid.index == b->gid.index && a->lid == b->lid;
}

static void on_port_event(struct rdma *rdma, struct port *port, enum ibv_event_type type)
{
    struct port_address before = port->address;
    bool usable = port_refresh(port, rdma->gid_setting);
    if (!usable)
        stop_rails(rdma, port, port->problem.text);
    else if (type == IBV_EVENT_PORT_ERR)
        stop_rails(rdma, port, "the port went down for a moment");
    else if (!same_address(&before, &port->address))
        stop_rails(rdma, port, "the port has a new address");
    if (usable) {
        LIST_EACH (struct bundle, bundle, &rdma->bundles, node)
            rails_retry_now(bundle);
    }
}

static void on_queue_event(struct rdma *rdma, struct ibv_cq *cq, enum ibv_event_type type)
{
    const struct queues *queues = cq->cq_context;
    if (queues->rail)
        rail_stop(queues->rail, KVF_ERR_DEVICE, "the NIC reports \"%s\"",
                  rdma->nics.verbs.event_type_str(type));
}

static void on_event(struct rdma *rdma, const struct device *device,
                     const struct ibv_async_event *event)
{
    struct port *ports = rdma->nics.ports;
    switch (event->event_type) {
    case IBV_EVENT_CQ_ERR:
        on_queue_event(rdma, event->element.cq, event->event_type);
        break;
    case IBV_EVENT_QP_FATAL:
    case IBV_EVENT_QP_REQ_ERR:
    case IBV_EVENT_QP_ACCESS_ERR:
        on_queue_event(rdma, event->element.qp->send_cq, event->event_type);
        break;
    case IBV_EVENT_DEVICE_FATAL:
        log_write(rdma->base.host->log, KVF_LOG_ERROR, "the RDMA device %s has failed",
                  device->name);
        for (struct port *port = ports; port < ports + rdma->nics.port_count; port++)
            if (port->device == device)
                stop_rails(rdma, port, "the device has failed");
        break;
    case IBV_EVENT_PORT_ACTIVE:
    case IBV_EVENT_PORT_ERR:
    case IBV_EVENT_LID_CHANGE:
    case IBV_EVENT_GID_CHANGE:
    case IBV_EVENT_PKEY_CHANGE:
    case IBV_EVENT_SM_CHANGE:
    case IBV_EVENT_CLIENT_REREGISTER:
        for (struct port *port = ports; port < ports + rdma->nics.port_count; port++)
            if (port->device == device && port->number == event->element.port_num)
                on_port_event(rdma, port, event->event_type);
        break;
    default:
        break;
    }
}

/* Until an event is acknowledged its queue cannot be destroyed, so it is safe to look at. */
static void read_events(struct watch *watch, uint32_t events)
{
    struct device_watch *watches = CONTAINER_OF(watch, struct device_watch, events);
    const struct device *device = watches->device;
    struct ibv_async_event event;
    while (device->verbs->get_async_event(device->context, &event) == 0) {
        on_event(watches->rdma, device, &event);
        device->verbs->ack_async_event(&event);
    }
    /* The descriptors of a device that was removed stay readable for ever. */
    if (errno == EIO || events & EPOLLHUP) {
        watch_stop(watches->rdma->base.host->poller, &watches->events);
        watch_stop(watches->rdma->base.host->poller, &watches->completions);
    }
}

static void read_completion_events(struct watch *watch, uint32_t events)
{
    (void)events;
    const struct device *device = CONTAINER_OF(watch, struct device_watch, completions)->device;
    struct ibv_cq *cq;
    void *context;
    if (device->verbs->get_cq_event(device->completions, &cq, &context))
        return;
    const struct queues *queues = context;
    if (queues->rail)
        channel_wake(queues->rail->bundle->channel);
    device->verbs->ack_cq_events(cq, 1);
}

static void read_errand_bell(struct watch *watch, uint32_t events)
{
    (void)events;
    struct rdma *rdma = CONTAINER_OF(watch, struct rdma, errand_bell);
    eventfd_t count;
    eventfd_read(watch->fd, &count);
    LIST_EACH (struct rail, rail, &rdma->preparing, preparing)
        if (errands_prepared(&rdma->errands, rail->queues))
            channel_wake(rail->bundle->channel);
}

int events_start(struct rdma *rdma, struct reason *reason)
{
    struct poller *poller = rdma->base.host->poller;
    int bell = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (bell < 0)
        return refuse_errno(reason, KVF_ERR_SYSTEM, "cannot make an eventfd");
    int result = watch_start(poller, &rdma->errand_bell, bell, EPOLLIN, read_errand_bell, reason);
    if (result) {
        close(bell);
        return result;
    }
    errands_init(&rdma->errands, bell);
    for (uint32_t i = 0; !result && i < rdma->nics.device_count; i++) {
        struct device *device = &rdma->nics.devices[i];
        struct device_watch *watches = &rdma->watches[i];
        *watches = (struct device_watch){{.fd = -1}, {.fd = -1}, rdma, device};
        result = watch_start(poller, &watches->events, device->context->async_fd, EPOLLIN,
                             read_events, reason);
        if (!result)
            result = watch_start(poller, &watches->completions, device->completions->fd, EPOLLIN,
                                 read_completion_events, reason);
    }
    return result;
}

void events_stop(struct rdma *rdma)
{
    struct poller *poller = rdma->base.host->poller;
    if (!rdma->errand_bell.ready)
        return;
    errands_finish(&rdma->errands);
    watch_close(poller, &rdma->errand_bell);
    for (uint32_t i = 0; i < PORT_LIMIT && rdma->watches[i].device; i++) {
        watch_stop(poller, &rdma->watches[i].events);
        watch_stop(poller, &rdma->watches[i].completions);
    }
}
