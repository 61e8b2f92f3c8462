/* For CPUs other than x86-64. The compiler picks the vectors, such as NEON's pairs on Arm, whose
 * cores also turn to streaming by themselves when whole lines are written in a row. */
#include "memory/host/lines.h"

const struct copy_path *copy_path_at(size_t index)
{
    return index == 0 ? &portable_path : NULL;
}
