// Gives pages their branches. The design is in page.h. These throw Stale.

#ifndef KERNELS_REDIS_GROWTH_H_
#define KERNELS_REDIS_GROWTH_H_

#include "kernels/redis/snapshot.h"

namespace tfra_compat::redis {

// Tries to make the page full. The branches come first, so that a page which is named and missing
// is always a loss. A job that dies in between leaves only empty pages, which go with the others.
void GiveBranches(const Generation& generation, int page);

// Whether the pages above this one still lead to it. In a cluster, a failover could take that back
// and leave the rows below out of reach. So a Session makes the question a write of its own, once:
// that waits for the replicas, and its loss is noticed as that of any other.
bool ConfirmPathTo(const Generation& generation, const Snapshot::PageState& page);

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_GROWTH_H_
