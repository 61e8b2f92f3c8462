#include "devices.h"

#include <spawn.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

const char *devices_of(int side)
{
    static char sides[2][512];
    const char *setting = getenv("KVFERRY_TEST_DEVICES");
    if (!setting || !setting[0])
        return NULL;
    const char *slash = strchr(setting, '/');
    const char *own = side == RECEIVER && slash ? slash + 1 : setting;
    snprintf(sides[side], sizeof sides[side], "%.*s", (int)strcspn(own, "/"), own);
    return sides[side];
}

void command(const char *format, ...)
{
    char line[256];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(line, sizeof line, format, arguments);
    va_end(arguments);
    char *words[32] = {0};
    char *rest = line;
    for (size_t i = 0; rest && i + 1 < COUNT_OF(words); i++)
        words[i] = strsep(&rest, " ");
    pid_t child;
    int status;
    ck_assert_int_eq(posix_spawnp(&child, line, NULL, NULL, words, (char *[]){NULL}), 0);
    ck_assert_int_eq(waitpid(child, &status, 0), child);
    ck_assert_msg(status == 0, "`%s` failed", format);
}

bool in_guest(void)
{
    return getenv("KVFERRY_GUEST") != NULL;
}

static void read_line(const char *class, const char *name, char line[64])
{
    char path[128];
    snprintf(path, sizeof path, "/sys/class/%s%s", class, name);
    FILE *file = fopen(path, "re");
    ck_assert_msg(file && fgets(line, 64, file), "cannot read %s", path);
    fclose(file);
}

void restore_cables(void)
{
    static const char *const ends[] = {"a0", "b0", "a1", "b1"};
    if (!in_guest())
        return;
    char name[64];
    char line[64];
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        snprintf(name, sizeof name, "%s/flags", ends[i]);
        read_line("net/", name, line);
        if (!(strtoul(line, NULL, 0) & 1))
            command("ip link set %s up", ends[i]);
        command("tc qdisc replace dev %s root noqueue", ends[i]);
    }
    for (size_t i = 0; i < COUNT_OF(ends); i++) {
        snprintf(name, sizeof name, "rxe_%s/ports/1/state", ends[i]);
        for (read_line("infiniband/", name, line); !strstr(line, "ACTIVE"); usleep(10000))
            read_line("infiniband/", name, line);
    }
}

uint64_t bytes_sent(const char *interface)
{
    char name[64];
    char line[64];
    snprintf(name, sizeof name, "%s/statistics/tx_bytes", interface);
    read_line("net/", name, line);
    return strtoull(line, NULL, 10);
}

uint64_t json_number(const char *json, const char *name)
{
    char key[80];
    snprintf(key, sizeof key, "\"%s\":", name);
    const char *at = strstr(json, key);
    ck_assert_msg(at, "there is no %s", key);
    return strtoull(at + strlen(key), NULL, 10);
}
