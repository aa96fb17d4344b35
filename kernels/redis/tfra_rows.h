// TFRA keeps a table in hashes named `<tag>:<flat name>{...}`, which this library does not read.

#ifndef KERNELS_REDIS_TFRA_ROWS_H_
#define KERNELS_REDIS_TFRA_ROWS_H_

#include <string>

#include "kernels/redis/client.h"

namespace tfra_compat::redis {

// Call it before creating `table`, which would start empty beside them. The namespace is the tag.
void RefuseIfTfraHasRows(Client& client, const std::string& table);

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_TFRA_ROWS_H_
