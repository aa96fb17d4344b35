// Builds the generation that follows a load: the loaded columns, and the kept ones reading as they
// did. Nobody else sees it meanwhile, and a builder that does not finish deletes it.

#ifndef KERNELS_REDIS_BUILDER_H_
#define KERNELS_REDIS_BUILDER_H_

#include <memory>
#include <vector>

#include "kernels/redis/head.h"
#include "kernels/redis/policy_ledger.h"
#include "kernels/redis/snapshot.h"

namespace tfra_compat::redis {

class Builder {
 public:
  // Columns of an earlier generation.
  struct Kept {
    std::shared_ptr<const Generation> from;
    std::vector<int> columns;
    Content at_most = Content::kData;  // Less than that drops rows.
  };

  // `rows` is how many a level is expected to be given, if that is known.
  Builder(const Head& head, const ShardSpec& spec, Kept kept,
          std::vector<Generation::Column> loaded, bool has_base_data, size_t rows = 0);
  ~Builder();

  const Generation& generation() const { return *generation_; }
  // Makes the pages, and copies the kept base rows. Put and Finish call it.
  void Begin();
  void Add(Generation::Column column);
  // For rows that are put in kept columns.
  void MarkAllWritten();
  // Before any own row. Kept rows then count as updated once, just now.
  void SetPolicyState(const PolicyState& state);
  // As the generation starts with it.
  PolicyState policy_state() const { return ledger_.State(); }
  // Takes the columns by name. Own rows must come last.
  void Put(const std::vector<std::string>& names, const RowChunk& chunk);
  // The generation is then a draft of its head.
  std::shared_ptr<Generation> Finish();

 private:
  void CopyKept(Reach level);
  void CopyOwnRowsOnce();
  void Write(const std::vector<int>& columns, const RowChunk& chunk);

  const Head& head_;
  const Kept kept_;
  const bool has_base_data_;
  std::shared_ptr<Generation> generation_;
  Content kept_content_ = Content::kPool;
  PolicyLedger ledger_;
  bool keeps_usage_ = false;
  int64_t base_rows_copied_ = 0;
  bool has_begun_ = false, has_own_rows_ = false;
  Clock::time_point touched_;
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_BUILDER_H_
