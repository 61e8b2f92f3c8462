/* Makes the core's allocations fail at random. */
#include "simulator/world.h"
#include "support/allocations.h"

bool allocation_fails(void)
{
    struct world *world = running_world;
    return world && world->allocating && world->failure_odds && !world->calm &&
           chance(world, world->failure_odds);
}
