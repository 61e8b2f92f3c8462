/* simulate [--trace] FIRST_SEED COUNT */
#include "simulator/world.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    bool tracing = argc == 4 && !strcmp(argv[1], "--trace");
    if (argc != 3 + tracing) {
        fputs("usage: simulate [--trace] FIRST_SEED COUNT\n", stderr);
        return 2;
    }
    uint64_t first = strtoull(argv[argc - 2], NULL, 10);
    uint64_t count = strtoull(argv[argc - 1], NULL, 10);
    struct outcomes outcomes = {0};
    for (uint64_t i = 0; i < count; i++)
        simulate(first + i, reader_of(NULL, 0), tracing, &outcomes);
    printf("%" PRIu64 " seeds, %" PRIu64 " steps, no rule broken; receivers ended:", count,
           outcomes.steps);
    for (int i = 0; i < (int)COUNT_OF(outcomes.counts); i++)
        if (outcomes.counts[i])
            printf(" %s=%" PRIu64, kvf_error_name(-i), outcomes.counts[i]);
    putchar('\n');
    return 0;
}
