/* The public calls that give an account of an engine. They read the transports, so as the pump. */
#include "base/text.h"
#include "engine/connection.h"

static uint64_t staging_bytes(const kvf_engine *engine)
{
    uint64_t bytes = 0;
    LIST_EACH (const struct connection, connection, &engine->connections, node)
        bytes += connection->wire.channel.staging_size;
    return bytes;
}

static void report_json(const kvf_engine *engine, struct buffer *json)
{
    put_format(json, "{\"address\": ");
    put_quoted(json, engine->listener.text);
    put_format(json, ", \"staging_bytes\": %" PRIu64 ",", staging_bytes(engine));
    core_report(engine->core, KVF_FORMAT_JSON, json);
    put_format(json, "\"transports\": {");
    for (unsigned i = 0; i < TRANSPORTS; i++) {
        const struct transport *transport = engine->transports[i];
        if (!transport)
            continue;
        put_format(json, "\"%s\": {", transport->ops->name);
        if (transport->ops->report)
            transport->ops->report(transport, json);
        json_close(json, '}');
    }
    json_close(json, '}');
    put_format(json, "\"memory\": {");
    memory_report(engine->memory, json);
    json_close(json, '}');
    json_close(json, '}');
    json->size -= json->failed ? 0 : 1;
}

static int check_format(int format, int other, struct reason *reason)
{
    if (format == KVF_FORMAT_JSON || format == other)
        return 0;
    return refuse(reason, KVF_ERR_INVALID, "this call does not give format %d", format);
}

int kvf_stats(kvf_engine *engine, int format, char *text, size_t capacity)
{
    struct reason reason;
    struct buffer report = {0};
    if (engine_enter(engine, &reason))
        return reason.code;
    if (check_format(format, KVF_FORMAT_PROMETHEUS, &reason))
        return engine_leave(engine, reason.code, &reason);
    pump_take(engine);
    engine_lock(engine);
    if (format == KVF_FORMAT_JSON) {
        report_json(engine, &report);
    } else {
        core_report_gauge(&report, "staging_bytes", "Staging that links hold",
                          staging_bytes(engine));
        core_report(engine->core, format, &report);
    }
    engine_unlock(engine);
    pump_give_back(engine);
    return engine_leave(engine, text_deliver(&report, text, capacity, &reason), &reason);
}

int kvf_group_explain(kvf_engine *engine, kvf_group group, int format, char *text, size_t capacity)
{
    struct reason reason;
    struct buffer account = {0};
    if (engine_enter(engine, &reason))
        return reason.code;
    if (check_format(format, KVF_FORMAT_TEXT, &reason))
        return engine_leave(engine, reason.code, &reason);
    pump_take(engine);
    engine_lock(engine);
    int result = core_group_explain(engine->core, group, format, &account, &reason);
    engine_unlock(engine);
    pump_give_back(engine);
    if (!result)
        result = text_deliver(&account, text, capacity, &reason);
    return engine_leave(engine, result, &reason);
}
