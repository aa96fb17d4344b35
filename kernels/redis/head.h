// The one key by which a shard is found. It names the live generation and its owner, lists the
// drafts, and holds the lock under which the live generation is replaced or gains a column.

#ifndef KERNELS_REDIS_HEAD_H_
#define KERNELS_REDIS_HEAD_H_

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "kernels/redis/generation.h"

namespace tfra_compat::redis {

class Head {
 public:
  using Fields = std::map<std::string, std::string>;

  // A draft that its Session has not used for this long is taken to be left over from a crash.
  static constexpr std::chrono::hours kDraftLife{1};
  static constexpr std::chrono::seconds kTouchEvery{5};

  static constexpr char kHalfRestored[] = "half_restored", kRestored[] = "restored";
  static constexpr char kSaved[] = "saved:";

  struct State {
    std::string Get(const std::string& field) const;
    std::string live() const { return Get("live"); }  // Empty if there is no table.
    // Grows each time that the live generation is replaced.
    int64_t loaded() const;
    // The last generation that came from a checkpoint, if any has.
    std::string restored() const { return Get(kRestored); }
    bool IsHalfRestored() const { return fields.count(kHalfRestored); }
    // What follows `kind` in the fields that begin with it.
    std::vector<std::string> Listed(std::string_view kind) const;

    Fields fields;
  };

  // Lapses if its holder dies.
  class Lock {
   public:
    // Waits for as long as another Session holds it and is alive.
    explicit Lock(const Head& head);
    ~Lock();
    Lock(const Lock&) = delete;

    // Fails if another Session has had it meanwhile.
    void Confirm();
    void KeepAlive();
    // Makes a draft the live generation, with `edits` to the head, and deletes the one it replaces.
    void Publish(const Generation& draft, Fields edits);
    // Deletes the generations that are neither live nor in use.
    void Collect();
    // An empty value deletes the field.
    void Edit(const Fields& edits);

   private:
    bool Take();

    const Head& head_;
    const std::string token_ = RandomId();
    Clock::time_point taken_;
  };

  Head(std::shared_ptr<Client> client, const std::string& table, int shard);

  const std::shared_ptr<Client>& client() const { return client_; }
  const std::string& table() const { return table_; }
  const std::string& key() const { return key_; }
  // What Redis knows this user of the shard by.
  const std::string& session() const { return session_; }

  State Read() const;
  // Waits while this shard has the rows of a restore and others do not yet.
  State ReadWhenWhole() const;
  // Null if there is no table. Updates `state` to the one that goes with the result.
  std::shared_ptr<Generation> OpenLive(State& state, const ShardSpec& spec,
                                       bool any_partitions = false) const;

  // Gives a generation what this Session has learnt under its name.
  void ShareHistory(Generation& generation) const;

  void NoteSavedTo(const std::string& folder) const;
  void TouchDraft(const std::string& id) const;
  // Only for a draft that was never offered to Publish: one that was may be live.
  void DiscardDraft(const std::string& id) const noexcept;
  void CollectLeftovers() const;

 private:
  void DeleteShardsFrom(int first, int end) const;

  const std::shared_ptr<Client> client_;
  const std::string table_;
  const int shard_;
  const std::string key_;
  const std::string session_ = RandomId();
  mutable std::mutex mutex_;
  mutable std::map<std::string, std::weak_ptr<History>> histories_;
};

// For a table, or a page of it, that Redis once had.
[[noreturn]] void FailLost(const Head& head);
[[noreturn]] void FailAbsent(const Head& head);

// For work on a generation that no other job can replace.
template <typename Work>
void FailingIfLost(const Head& head, Work&& work) {
  try {
    work();
  } catch (Stale) {
    FailLost(head);
  }
}

}  // namespace tfra_compat::redis

#endif  // KERNELS_REDIS_HEAD_H_
