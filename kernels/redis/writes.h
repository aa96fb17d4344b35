// The writes of Storage, on a generation. Each can be run again after Stale, and goes on from
// where it was, or fails if it cannot.

#ifndef KERNELS_REDIS_WRITES_H_
#define KERNELS_REDIS_WRITES_H_

#include <map>
#include <vector>

#include "kernels/redis/enforcer.h"
#include "kernels/redis/row_edit.h"

namespace tfra_compat::redis {

void RemoveRows(const Generation& generation, Keys keys);

// Takes a factor by column.
void ScaleColumns(const Generation& generation, const std::map<int, double>& factors);

class Updater {
 public:
  // The enforcer is null without a policy.
  Updater(const UpdateRequest& request, Enforcer* enforcer)
      : request_(request),
        enforcer_(enforcer),
        distinct_(request.keys),
        edit_(distinct_.keys(), Reach::kAny) {}

  // `columns` are those of the request, by their place in this generation.
  void Run(const Generation& generation, const std::vector<int>& columns, const Lookup* recent);

 private:
  void Apply(const Generation& generation, const std::vector<int>& columns, const Lookup* recent);

  const UpdateRequest& request_;
  Enforcer* const enforcer_;
  const DistinctKeys distinct_;
  RowEdit edit_;
  std::optional<Enforcer::Stamp> stamp_;
  bool has_decayed_ = false, is_applied_ = false;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_WRITES_H_
