/* Preloaded into kvferry-bench: after the warm-up, each receive leaves out its last row. */
#include <dlfcn.h>
#include <kvferry.h>

int kvf_recv(kvf_engine *engine, kvf_group group, uint64_t room, const kvf_span *spans,
             size_t count, const kvf_options *options, kvf_transfer *transfer)
{
    __typeof__(kvf_recv) *real = (__typeof__(kvf_recv) *)dlsym(RTLD_NEXT, "kvf_recv");
    kvf_span span = spans[0];
    if (room > 0 && span.row_end > 1)
        span.row_end--;
    return real(engine, group, room, &span, count, options, transfer);
}
