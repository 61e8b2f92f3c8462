/* What this host offers, and the remedy for each problem. It tries things rather than guess. */
#include "transport/rdma/explain.h"
#include "base/text.h"
#include "memory/memory.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/io_uring.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <unistd.h>

/* A link takes a few descriptors, and a large deployment has hundreds of links. */
#define FEW_FILES 4096

struct survey {
    struct buffer json;
    struct buffer problems; /* each followed by a comma */
    struct buffer gpus;     /* of struct memory_place */
};

static void add_problem(struct survey *survey, const char *problem, const char *remedy)
{
    put_format(&survey->problems, "{\"problem\": ");
    put_quoted(&survey->problems, problem);
    put_format(&survey->problems, ", \"remedy\": ");
    put_quoted(&survey->problems, remedy);
    put_format(&survey->problems, "},");
}

/* Closes a descriptor on which `what` was the latest thing tried. */
static int end_trial(int fd, bool worked, const char *what, struct reason *reason)
{
    int result = worked ? 0 : refuse_errno(reason, KVF_ERR_SYSTEM, "%s", what);
    if (fd >= 0)
        close(fd);
    return result;
}

static int try_shared_memory(struct reason *reason)
{
    int fd = memfd_create("kvferry-trial", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    bool worked = fd >= 0 && !ftruncate(fd, 1) && !fcntl(fd, F_ADD_SEALS, F_SEAL_SHRINK);
    if (end_trial(fd, worked, "shm cannot work, because a sealed memfd is refused", reason))
        return reason->code;

    /* With no name, the kernel picks an abstract one. */
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    fd = socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0);
    worked = fd >= 0 && !bind(fd, (struct sockaddr *)&address, sizeof address.sun_family);
    return end_trial(fd, worked, "shm cannot work, because a unix socket is refused", reason);
}

static int try_io_uring(struct reason *reason)
{
    struct io_uring_params parameters = {0};
    int fd = (int)syscall(SYS_io_uring_setup, 1, &parameters);
    return end_trial(fd, fd >= 0, "the store's disk tier is slower, because io_uring is refused",
                     reason);
}

static void survey_feature(struct survey *survey, const char *name, int trial(struct reason *),
                           const char *remedy)
{
    struct reason reason;
    bool works = trial(&reason) == 0;
    put_format(&survey->json, ", \"%s\": %s", name, works ? "true" : "false");
    if (!works)
        add_problem(survey, reason.text, remedy);
}

/* Gives the soft limit, and writes null if there is none. */
static rlim_t survey_limit(struct survey *survey, const char *name, int resource)
{
    struct rlimit limit;
    if (getrlimit(resource, &limit) || limit.rlim_cur == RLIM_INFINITY) {
        put_format(&survey->json, ", \"%s\": null", name);
        return RLIM_INFINITY;
    }
    put_format(&survey->json, ", \"%s\": %" PRIu64, name, (uint64_t)limit.rlim_cur);
    return limit.rlim_cur;
}

static void survey_limits(struct survey *survey)
{
    /* This one matters only with a NIC, so rdma_explain() says when it is a problem. */
    survey_limit(survey, "locked_memory_limit", RLIMIT_MEMLOCK);
    rlim_t files = survey_limit(survey, "open_files_limit", RLIMIT_NOFILE);
    if (files < FEW_FILES) {
        struct reason reason;
        reason_format(&reason, KVF_ERR_LIMIT,
                      "the limit on open files is %u, and each link takes a few", (unsigned)files);
        add_problem(survey, reason.text, "with many peers, raise it with `ulimit -n 65536`");
    }
}

int kvf_host_explain(char *text, size_t capacity)
{
    struct reason reason;
    struct survey survey = {0};
    put_format(&survey.json, "{\"version\": \"%s\"", kvf_version());
    survey_limits(&survey);
    survey_feature(&survey, "shared_memory", try_shared_memory,
                   "allow memfd_create and unix sockets in the sandbox or seccomp profile; until "
                   "then, peers on this host use RDMA or TCP");
    survey_feature(&survey, "io_uring", try_io_uring,
                   "allow the io_uring calls in the container's seccomp profile, and set `sysctl "
                   "kernel.io_uring_disabled=0`; transfers do not need it");
    put_format(&survey.json, ", \"cuda\": ");
    memory_explain_gpus(&survey.json, &survey.problems, &survey.gpus);
    put_format(&survey.json, ", \"rdma\": ");
    rdma_explain(&survey.json, (const void *)survey.gpus.data,
                 survey.gpus.size / sizeof(struct memory_place));

    put_format(&survey.json, ", \"problems\": [");
    if (survey.problems.size)
        put_bytes(&survey.json, survey.problems.data, survey.problems.size - 1);
    put_format(&survey.json, "]}");
    survey.json.failed |= survey.problems.failed || survey.gpus.failed;
    buffer_free(&survey.gpus);
    buffer_free(&survey.problems);
    return publish(text_deliver(&survey.json, text, capacity, &reason), &reason);
}
