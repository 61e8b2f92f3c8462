/* A whole cluster whose messages the fuzzer damages, so that it reaches every handler in every
 * state. The first two bytes choose the seed. */
#include "simulator/world.h"
#include "support/fuzz.h"

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct outcomes outcomes = {0};
    if (size > 2)
        simulate((uint64_t)data[0] << 8 | data[1], reader_of(data + 2, size - 2), false, &outcomes);
    return 0;
}
