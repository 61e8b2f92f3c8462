/* kvferry-bench. It uses the public API alone, as any application would. */
#include "receiver.h"
#include "report.h"
#include "sender.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/random.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXIT_USAGE 2

static bool measure_all(struct control *control, const struct options *options, const char *address)
{
    struct result results[MOST_WORKLOADS] = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < options->workload_count; i++) {
        ok = receiver_measure(control, address, options, &options->workloads[i], &results[i]);
        if (ok && !options->json)
            report_row(options, &results[i], i == 0);
    }
    if (ok && options->json)
        report_json(options, results, options->workload_count);
    for (size_t i = 0; i < options->workload_count; i++)
        free(results[i].stats);
    return ok;
}

static bool run_receiver(const struct options *options, const char *address)
{
    struct control control;
    bool ok = control_connect(&control, options, address);
    if (ok) {
        const char *lack =
            memory_named(options->settings.memory)->open((int)options->gpus[RECEIVER]);
        if (lack)
            report_skip(options, lack);
        else
            ok = measure_all(&control, options, address);
        control_quit(&control);
    }
    control_close(&control);
    return ok;
}

static bool run_listener(const struct options *options)
{
    struct control control;
    bool ok = control_listen(&control, options, options->listen);
    if (ok) {
        printf("listening on %s; the side that connects chooses the workload\n",
               kvf_engine_address(control.engine));
        fflush(stdout);
        ok = sender_serve(&control, options);
    }
    control_close(&control);
    return ok;
}

/* Tells the parent its address, or why it has none. Later failures reach it as replies. */
static _Noreturn void run_child(const struct options *options, int parent)
{
    struct control control;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    bool ok = control_listen(&control, options, NULL);
    ok = dprintf(parent, "%c%s", ok ? '+' : '-',
                 ok ? kvf_engine_address(control.engine) : failure()) > 0 &&
         ok;
    close(parent);
    ok = ok && sender_serve(&control, options);
    control_close(&control);
    exit(ok ? EXIT_SUCCESS : EXIT_FAILURE);
}

static bool run_both(struct options *options)
{
    if (options->settings.flags & KVF_ENGINE_ENCRYPT && !options->key_file) {
        options->key_size = sizeof options->key;
        if (getentropy(options->key, sizeof options->key) != 0)
            return fail("cannot make a key: %s", strerror(errno));
    }
    int ends[2];
    pid_t child = pipe(ends) == 0 ? fork() : -1;
    if (child < 0)
        return fail("cannot start the sender: %s", strerror(errno));
    if (child == 0) {
        close(ends[0]);
        run_child(options, ends[1]);
    }

    char answer[KVF_MESSAGE_SIZE] = "-the sender died";
    close(ends[1]);
    ssize_t size = read(ends[0], answer, sizeof answer - 1);
    close(ends[0]);
    if (size > 0)
        answer[size] = '\0';
    bool ok = answer[0] == '+' ? run_receiver(options, answer + 1) : fail("%s", answer + 1);
    if (!ok)
        kill(child, SIGKILL);
    int status = 0;
    waitpid(child, &status, 0);
    return ok && (status == 0 || fail("the sender did not end cleanly"));
}

int main(int count, char **arguments)
{
    static struct options options;
    if (!options_parse(&options, count, arguments)) {
        fprintf(stderr, "kvferry-bench: %s\nTry --help.\n", failure());
        return EXIT_USAGE;
    }

    bool ok = true;
    if (options.help)
        fputs(usage, stdout);
    else if (options.version)
        printf(options.json ? "{\"version\": \"%s\"}\n" : "kvferry-bench %s\n", kvf_version());
    else if (options.listen)
        ok = run_listener(&options);
    else if (options.connect)
        ok = run_receiver(&options, options.connect);
    else
        ok = run_both(&options);

    if (ok && (fflush(stdout) != 0 || ferror(stdout)))
        ok = fail("cannot write the report: %s", strerror(errno));
    if (!ok)
        report_failure(&options);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
