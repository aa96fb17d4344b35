// Tells the ops that Redis storage is in the same program, so that they do not look for _redis.so.

#include "kernels/redis/live_rows.h"
#include "kernels/table/dictionary.h"
#include "kernels/table/open_storage.h"

#define TFRA_COMPAT_LINK(function)         \
  static const bool function##_is_linked = \
      tfra_compat::LinkRedisFunction(#function, reinterpret_cast<void*>(&function))

TFRA_COMPAT_LINK(TfraCompatOpenStorage);
TFRA_COMPAT_LINK(TfraCompatOpenDictionary);
TFRA_COMPAT_LINK(TfraCompatOpenLiveRows);
