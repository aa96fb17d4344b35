#include "kernels/redis/live_rows.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/redis/head.h"
#include "kernels/redis/snapshot.h"
#include "kernels/table/requests.h"

namespace tfra_compat::redis {
namespace {

using Shard = std::shared_ptr<const Generation>;
using Shards = std::vector<Shard>;

bool HaveSameIds(const Shards& some, const Shards& others) {
  return std::equal(some.begin(), some.end(), others.begin(), others.end(),
                    [](const Shard& a, const Shard& b) { return a->name.id == b->name.id; });
}

class RedisRows final : public LiveRows {
 public:
  explicit RedisRows(const StorageRequest& request)
      : request_(request), client_(Client::For(Url::Parse(request.location))) {}

  void Find(Keys keys, char* rows) override {
    CheckKeys(request_.spec, keys);
    const Milliseconds timeout = client_->url().timeout;
    const Clock::time_point deadline = Clock::now() + timeout;
    Shards shards = Current(false), failed;
    for (Backoff backoff;; backoff.Wait(), shards = Current(true)) {
      size_t reading = 0;
      try {
        if (!shards.empty()) return Read(shards, keys, rows, reading);
      } catch (const Stale stale) {
        // A restore deletes a generation only once the heads name another.
        if (stale == Stale::kGone && HaveSameIds(std::exchange(failed, shards), shards)) {
          FailLost(HeadOf(reading));
        }
      }
      if (Clock::now() > deadline) {
        Fail(ErrorCode::kUnreachable, "another job has been restoring it for ", timeout.count(),
             " ms, or has stopped halfway through a change of its partitions");
      }
    }
  }

 private:
  Head HeadOf(int shard) const { return Head(client_, request_.table_name, shard); }

  // Empty while a restore is changing the partitions, which it does shard by shard.
  Shards Current(bool reopen) {
    std::unique_lock lock(mutex_);
    const Shards known = shards_;
    if (!reopen && !known.empty() && Clock::now() < checked_ + Head::kTouchEvery) return known;
    lock.unlock();
    const Shards shards = OpenAll(known, reopen);
    if (shards.empty()) return {};
    lock.lock();
    checked_ = Clock::now();
    return shards_ = shards;
  }

  Shards OpenAll(const Shards& known, bool reopen) const {
    const auto open = [&](size_t shard) {
      return Open(shard, !reopen && shard < known.size() ? known[shard] : nullptr);
    };
    Shards shards = {open(0)};
    if (!shards[0]) known.empty() ? FailAbsent(HeadOf(0)) : FailLost(HeadOf(0));
    const Geometry geometry = shards[0]->spec.geometry;
    try {
      for (int shard = 1; shard < geometry.shards(); ++shard) {
        const Shard& next = shards.emplace_back(open(shard));
        if (!next && known.empty()) FailAbsent(HeadOf(shard));
        if (!next && known[0]->spec.geometry.RoutesLike(geometry)) FailLost(HeadOf(shard));
        if (!next || !next->spec.geometry.RoutesLike(geometry)) return {};
      }
    } catch (const TableError& error) {
      // A restore to fewer partitions replaces the first shard, and then deletes the last ones.
      const bool is_missing =
          error.code() == ErrorCode::kDataLoss || error.code() == ErrorCode::kNotFound;
      if (is_missing && HeadOf(0).Read().live() != shards[0]->name.id) return {};
      throw;
    }
    return shards;
  }

  // Null if Redis has no such shard.
  Shard Open(int shard, const Shard& known) const {
    const Head head = HeadOf(shard);
    Head::State state = head.Read();
    if (known && known->name.id == state.live()) return known;
    ShardSpec spec = request_.spec;
    spec.shard = shard;
    return head.OpenLive(state, spec, /*any_partitions=*/true);
  }

  // Leaves `s` at the shard that throws.
  void Read(const Shards& shards, Keys keys, char* rows, size_t& s) const {
    if (shards.size() == 1) return ReadShard(shards[0], keys, rows);
    const size_t row_bytes = request_.spec.row_bytes();
    std::vector<std::vector<int64_t>> indices(shards.size());
    std::vector<std::vector<char*>> places(shards.size());
    for (size_t i = 0; i < keys.size; ++i) {
      const Geometry::Location at = shards[0]->spec.geometry.Locate(keys.data[i]);
      indices[at.shard].push_back(at.index);
      places[at.shard].push_back(rows + i * row_bytes);
    }
    for (s = 0; s < shards.size(); ++s) {
      std::vector<char> found(indices[s].size() * row_bytes);
      ReadShard(shards[s], {indices[s].data(), indices[s].size()}, found.data());
      for (size_t i = 0; i < places[s].size(); ++i) {
        std::memcpy(places[s][i], &found[i * row_bytes], row_bytes);
      }
    }
  }

  static void ReadShard(const Shard& shard, Keys keys, char* rows) {
    const std::optional<int> weights = shard->ColumnNamed(Generation::kWeights);
    if (!weights) throw Stale::kHasMoreColumns;
    Lookup(shard, keys).CopyTo(*weights, rows);
  }

  const StorageRequest request_;
  const std::shared_ptr<Client> client_;
  std::mutex mutex_;
  Shards shards_;
  Clock::time_point checked_;
};

}  // namespace
}  // namespace tfra_compat::redis

tfra_compat::LiveRows* TfraCompatOpenLiveRows(const tfra_compat::StorageRequest& request) {
  return new tfra_compat::redis::RedisRows(request);
}
