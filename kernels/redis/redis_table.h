// A shard in Redis, as one Session sees it.
//
// Nothing in a graph tells a trainer from an evaluator: both initialise and restore, and both may
// hold a train op. So a load goes to a draft, a generation that only this Session reads, and the
// draft replaces the live table when the Session first writes, which only a trainer does. Even then
// it must have the right to: see ownership.h. From then on this Session's loads apply at once.
//
// The layers below: head.h finds the live generation, generation.h and page.h lay it out,
// snapshot.h reads it, row_cache.h spares it some rows, row_edit.h and page_writer.h write it,
// history.h notices when Redis loses those writes, enforcer.h bounds it, and client.h reaches the
// servers.
//
// Unlike a table in memory, a write that fails may have reached some of its rows, once each.

#ifndef KERNELS_REDIS_REDIS_TABLE_H_
#define KERNELS_REDIS_REDIS_TABLE_H_

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/redis/enforcer.h"
#include "kernels/redis/head.h"
#include "kernels/redis/ownership.h"
#include "kernels/redis/snapshot.h"
#include "kernels/table/open_storage.h"
#include "kernels/table/shared_mutex.h"

namespace tfra_compat::redis {

class RedisTable final : public Storage {
 public:
  // Does not connect yet.
  explicit RedisTable(const StorageRequest& request);
  ~RedisTable() override;

  const ShardSpec& spec() const override { return spec_; }
  ShardStats Stats() const override;
  ColumnId Attach(const std::string& name) override;
  bool IsInitialized(ColumnId column) const override;
  std::unique_ptr<Loader> BeginLoad(LoadPlan plan) override;
  void Find(ColumnId column, Keys keys, char* rows, const ParallelFor& parallel) const override;
  std::optional<size_t> FindAndCount(ColumnId column, Keys keys, char* rows,
                                     const ParallelFor& parallel) const override;
  void Contains(Keys keys, bool* found) const override;
  void Update(const UpdateRequest& request, const ParallelFor& parallel) override;
  void Scale(ColumnId column, double factor) override;
  void Remove(Keys keys) override;
  void Clear() override;
  std::vector<Pool> Scan(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                         const ChunkVisitor& visit) const override;
  void WillSaveTo(const std::string& folder) override;
  std::string Position() const override;
  bool ResumeFromLiveRows(const std::string& position) override;
  std::unique_ptr<Replacement> BeginReplacement(Replacement::Purpose purpose) override;
  uint64_t Replacements() const override { return replacements_; }
  void SetGlobalStep(int64_t step) override;
  void RemoveExpired() override;
  std::optional<PolicyState> GetPolicyState() const override;

 private:
  class Load;    // redis_table_load.cc
  class Refill;  // redis_table_replace.cc
  using GenerationRef = std::shared_ptr<const Generation>;

  struct Column {
    std::string variable;
    std::string name;  // In Redis.
    mutable std::atomic<bool> initialized{false};
  };

  struct Draft {
    GenerationRef generation;
    bool has_data = false;
    // It holds only initial values while a table is live. That may be another model's table, or the
    // one that this Session was meant to read, so it may read neither until it restores.
    bool is_ambiguous = false;
    bool was_offered = false;
    Provenance provenance = {};
    std::string seen = {};  // LiveDigests when it was restored, in the first partition.
  };

  // What this Session has seen of the head.
  struct Known {
    std::string table_id;  // Stays through a restore, and differs after Redis lost it.
    int64_t loaded = 0;    // The highest for that id.
  };

  Known known() const;
  bool Joins() const { return mode_ == Mode::kShare || mode_ == Mode::kRead; }
  bool HasAnyColumn() const;
  void CheckInitialized(const std::vector<ColumnId>& ids) const;

  // These call `work(generation)`, and again for as long as it throws Stale and time is left.
  template <typename Work>
  auto Reading(Work&& work) const;
  template <typename Work>
  void Writing(Work&& work);
  template <typename Work>
  auto Retrying(Work&& work) const;

  // These need structure_.
  GenerationRef Current() const;
  // Looks at the head, and fails unless the live table is one that this Session may go on with.
  GenerationRef Follow(bool reopen) const;
  void Adopt(GenerationRef live, const Head::State& state) const;
  std::vector<int> PlacesOf(const std::vector<ColumnId>& ids, const Generation& generation) const;

  // redis_table_losses.cc. These fail if Redis has lost writes, and may throw Stale.
  // `known` is from before `state` was read.
  void CheckNotTakenBack(const Head::State& state, const Known& known) const;
  // Returns the versions of the pages.
  Generation::Versions CheckNothingLost(const Generation& live, const Head::State& state) const;
  void CheckResumable(const Generation& live, const Head::State& state,
                      const std::string& position) const;
  std::string PositionOf(const Generation& generation, bool is_draft) const;

  // redis_table_owner.cc. The result of OwnershipOf refers to `state` and to the draft.
  Ownership OwnershipOf(const Head::State& state) const;
  // The head that says whose the partition of `state` is.
  Head::State DecidingHead(const Head::State& state) const;
  std::string DigestOf(const Head& head, const Head::State& state) const;
  std::string LiveDigests(const Head::State& first) const;
  bool WasWrittenSince(const std::string& digests) const;
  void CheckMayReplace(const Head::State& state) const;
  // These need structure_ exclusively.
  void MakeLive(Head::Lock& lock, const GenerationRef& generation, Head::Fields edits);
  void Publish(bool only_if_absent);
  void DropDraft() noexcept;

  [[noreturn]] void RefuseToWrite() const;
  [[noreturn]] void RefuseOthersTable() const;

  const ShardSpec spec_;
  const std::string weights_name_;
  const Head head_;
  const Mode mode_;
  const std::unique_ptr<Enforcer> enforcer_;  // Null without a policy.

  std::array<Column, Generation::kMaxColumns> columns_;
  std::atomic<int> column_count_{0};

  mutable SharedMutex structure_;  // Exclusive to load or to publish.
  std::optional<Draft> draft_;
  std::string restored_before_;  // What the head said when ResumeFromLiveRows looked.
  std::atomic<bool> has_written_{false};
  mutable std::atomic<uint64_t> replacements_{0};

  mutable std::mutex mutex_;  // Guards the rest, and is never held while Redis is asked.
  mutable GenerationRef live_;
  mutable Known known_;
  mutable Clock::time_point checked_;
  mutable std::shared_ptr<const Lookup> last_lookup_;  // For the update that follows it.
};

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_REDIS_TABLE_H_
