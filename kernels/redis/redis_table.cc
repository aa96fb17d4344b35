// Reads and writes. The design is in redis_table.h.

#include "kernels/redis/redis_table.h"

#include <algorithm>

#include "kernels/redis/writes.h"
#include "kernels/table/requests.h"

namespace tfra_compat::redis {
namespace {

const ShardSpec& Checked(const ShardSpec& spec) {
  constexpr size_t kMaxRowBytes = 1 << 20;
  const Policy& policy = spec.policy;
  if (policy.admit_after != 1) {
    Fail(ErrorCode::kInvalidArgument, "Redis storage cannot honour admit_after");
  }
  if (policy.max_rows != 0 &&
      (policy.max_rows < spec.geometry.shards() || policy.evict == Eviction::kNone)) {
    Fail(ErrorCode::kInvalidArgument, "max_rows=", policy.max_rows, " needs a way to evict, and a ",
         "row for each of its ", spec.geometry.shards(), " partitions");
  }
  if (spec.shard < 0 || spec.shard >= spec.geometry.shards()) {
    Fail(ErrorCode::kInvalidArgument, "there is no shard ", spec.shard, " among ",
         spec.geometry.shards());
  }
  if (spec.width < 1 || spec.width > kMaxRowBytes / SizeOf(spec.type)) {
    Fail(ErrorCode::kInvalidArgument, "a row in Redis holds from one value to ", kMaxRowBytes,
         " bytes, not ", spec.width, " values");
  }
  return spec;
}

}  // namespace

RedisTable::RedisTable(const StorageRequest& request)
    : spec_(Checked(request.spec)),
      weights_name_(request.weights_name),
      head_(Client::For(Url::Parse(request.location)), request.table_name, spec_.shard),
      mode_(head_.client()->url().mode),
      enforcer_(spec_.policy.RanksRows() ? std::make_unique<Enforcer>(head_, spec_) : nullptr) {}

RedisTable::~RedisTable() { DropDraft(); }

ColumnId RedisTable::Attach(const std::string& variable) {
  const std::lock_guard lock(mutex_);
  const int count = column_count_;
  for (ColumnId id = 0; id < count; ++id) {
    if (columns_[id].variable == variable) return id;
  }
  if (count == Generation::kMaxColumns) {
    Fail(ErrorCode::kResourceExhausted, "a table holds at most ", count - 1, " slots");
  }
  // Without the name of the partition, so that a reader with other partitions finds the weights.
  const bool is_named_after_weights = variable.rfind(weights_name_, 0) == 0;
  columns_[count].variable = variable;
  columns_[count].name = is_named_after_weights
                             ? Generation::kWeights + variable.substr(weights_name_.size())
                             : "=" + variable;
  return column_count_++;
}

bool RedisTable::IsInitialized(ColumnId id) const {
  const Column& column = columns_[id];
  if (column.initialized || !Joins()) return column.initialized;
  Head::State state = head_.Read();
  const GenerationRef live = head_.OpenLive(state, spec_);
  if (!live || !live->ColumnNamed(column.name)) return false;
  const std::lock_guard lock(mutex_);
  if (known_.table_id.empty()) known_ = {state.Get("table"), state.loaded()};
  return column.initialized = true;
}

RedisTable::Known RedisTable::known() const {
  const std::lock_guard lock(mutex_);
  return known_;
}

RedisTable::GenerationRef RedisTable::Current() const {
  std::unique_lock lock(mutex_);
  const GenerationRef live = live_;
  const bool is_due = Clock::now() > checked_ + Head::kTouchEvery;
  if (is_due) checked_ = Clock::now();
  lock.unlock();
  if (is_due && draft_ && !draft_->was_offered) head_.TouchDraft(draft_->generation->name.id);
  if (draft_) return draft_->generation;
  // A job that died while it replaced the table has left the old generation there. And one that has
  // lost writes fails before it could find out that another job has replaced it.
  return live && !is_due && !live->history->is_broken ? live : Follow(false);
}

RedisTable::GenerationRef RedisTable::Follow(bool reopen) const {
  std::unique_lock lock(mutex_);
  GenerationRef live = live_;
  const Known known = known_;
  const std::string& table_id = known.table_id;
  lock.unlock();
  try {
    Head::State state = head_.ReadWhenWhole();
    if (reopen || !live || live->name.id != state.live()) live = head_.OpenLive(state, spec_);
    if (!live) table_id.empty() ? FailAbsent(head_) : FailLost(head_);
    const bool only_looks = mode_ == Mode::kRead;
    if (!only_looks && !table_id.empty() && state.Get("table") != table_id) FailLost(head_);
    if (!only_looks) CheckNotTakenBack(state, known);
    if (!only_looks && !Joins() && state.Get("owner") != head_.session()) {
      Fail(ErrorCode::kFailedPrecondition, "another Session has taken it over in Redis. Sessions ",
           "that train one table together need mode=share in the URL, and the ranks of an ",
           "all-reduce job a namespace each");
    }
    Adopt(live, state);
    return live;
  } catch (const TableError&) {
    lock.lock();
    checked_ = {};
    throw;
  }
}

void RedisTable::Adopt(GenerationRef live, const Head::State& state) const {
  const std::lock_guard lock(mutex_);
  if (!live_ || live_->name.id != live->name.id) ++replacements_;
  live_ = std::move(live);
  if (known_.table_id != state.Get("table")) known_ = {state.Get("table")};
  known_.loaded = std::max(known_.loaded, state.loaded());
  checked_ = Clock::now();
}

std::vector<int> RedisTable::PlacesOf(const std::vector<ColumnId>& ids,
                                      const Generation& generation) const {
  std::vector<int> places;
  for (const ColumnId id : ids) {
    const Column& column = columns_[id];
    const std::optional<int> place = generation.ColumnNamed(column.name);
    if (!place && !draft_ && Follow(true)->ColumnNamed(column.name)) {
      throw Stale::kHasMoreColumns;
    }
    if (!place) RefuseUninitialized(column.variable);
    places.push_back(*place);
  }
  return places;
}

template <typename Work>
auto RedisTable::Retrying(Work&& work) const {
  std::optional<Clock::time_point> deadline;
  const Milliseconds timeout = head_.client()->url().timeout;
  for (Backoff backoff;; backoff.Wait()) {
    const GenerationRef generation = Current();
    try {
      return work(generation);
    } catch (const Stale stale) {
      if (draft_) FailLost(head_);
      const bool is_same = Follow(stale == Stale::kHasMoreColumns)->name.id == generation->name.id;
      if (is_same && stale == Stale::kGone) FailLost(head_);
      if (!deadline) deadline = Clock::now() + timeout;
      if (Clock::now() > *deadline) {
        Fail(ErrorCode::kUnreachable, "another job has been loading it for ", timeout.count(),
             " ms");
      }
    }
  }
}

template <typename Work>
auto RedisTable::Reading(Work&& work) const {
  const std::shared_lock structure(structure_);
  if (draft_ && draft_->is_ambiguous) RefuseOthersTable();
  return Retrying(work);
}

template <typename Work>
void RedisTable::Writing(Work&& work) {
  if (mode_ == Mode::kRead) RefuseToWrite();
  std::shared_lock structure(structure_);
  while (draft_) {
    structure.unlock();
    if (const std::lock_guard exclusive(structure_); draft_) Publish(false);
    structure.lock();
  }
  has_written_ = true;
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Lookup> lookup = std::move(last_lookup_);
  lock.unlock();
  Retrying([&](const GenerationRef& generation) { work(*generation, lookup.get()); });
}

void RedisTable::CheckInitialized(const std::vector<ColumnId>& ids) const {
  for (const ColumnId id : ids) {
    if (columns_[id].initialized || Joins()) continue;
    // A load in progress may be about to initialise it.
    const std::shared_lock structure(structure_);
    if (!columns_[id].initialized) RefuseUninitialized(columns_[id].variable);
  }
}

bool RedisTable::HasAnyColumn() const {
  for (ColumnId id = 0; id < column_count_; ++id) {
    if (IsInitialized(id)) return true;
  }
  return false;
}

ShardStats RedisTable::Stats() const {
  if (!HasAnyColumn()) return {};
  const std::shared_lock structure(structure_);
  ShardStats stats = Retrying([](const GenerationRef& generation) { return generation->Stats(); });
  if (enforcer_) enforcer_->AddTo(stats);
  return stats;
}

void RedisTable::Find(ColumnId column, Keys keys, char* rows, const ParallelFor& parallel) const {
  FindAndCount(column, keys, rows, parallel);
}

std::optional<size_t> RedisTable::FindAndCount(ColumnId column, Keys keys, char* rows,
                                               const ParallelFor&) const {
  CheckKeys(spec_, keys);
  CheckInitialized({column});
  return Reading([&](const GenerationRef& generation) {
    const int place = PlacesOf({column}, *generation)[0];
    auto lookup = std::make_shared<const Lookup>(generation, keys);
    const size_t found = lookup->CopyTo(place, rows);
    const std::lock_guard lock(mutex_);
    if (has_written_) last_lookup_.swap(lookup);
    return found;
  });
}

void RedisTable::Contains(Keys keys, bool* found) const {
  CheckKeys(spec_, keys);
  if (!HasAnyColumn()) return void(std::fill_n(found, keys.size, false));
  Reading([&](const GenerationRef& generation) { ContainsIn(*generation, keys, found); });
}

void RedisTable::Update(const UpdateRequest& request, const ParallelFor&) {
  CheckUpdate(spec_, request);
  CheckInitialized(request.columns);
  Updater updater(request, enforcer_.get());
  Writing([&](const Generation& generation, const Lookup* recent) {
    CheckSamePolicy(spec_.policy, generation);
    updater.Run(generation, PlacesOf(request.columns, generation), recent);
  });
}

void RedisTable::Scale(ColumnId column, double factor) {
  CheckScale(factor);
  CheckInitialized({column});
  Writing([&](const Generation& generation, const Lookup*) {
    ScaleColumns(generation, {{PlacesOf({column}, generation)[0], factor}});
  });
}

void RedisTable::Remove(Keys keys) {
  CheckKeys(spec_, keys);
  if (!HasAnyColumn()) return;
  Writing([&](const Generation& generation, const Lookup*) { RemoveRows(generation, keys); });
  if (enforcer_) enforcer_->Forget(keys);
}

std::vector<Pool> RedisTable::Scan(const std::vector<ColumnId>& columns, size_t rows_per_chunk,
                                   const ChunkVisitor& visit) const {
  CheckInitialized(columns);
  std::vector<int> places;
  bool is_draft = false;
  // Whoever reads all rows may be saving them. A reader may as well be serving them, as top_k does,
  // so it finds out only from Position.
  const auto check = [&](const Generation& generation) {
    mode_ == Mode::kRead ? void(generation.Stats()) : void(PositionOf(generation, is_draft));
  };
  const GenerationRef generation = Reading([&](const GenerationRef& current) {
    places = PlacesOf(columns, *current);
    is_draft = draft_.has_value();
    check(*current);
    return current;
  });
  try {
    for (const Reach level : {Reach::kBaseRows, Reach::kOwnRows}) {
      ScanLevel(*generation, level, places, !!enforcer_, rows_per_chunk, visit);
    }
    std::vector<Pool> pools = CurrentPools(*generation, places);
    check(*generation);
    return pools;
  } catch (Stale) {
    Fail(ErrorCode::kDataLoss, "Redis lost or replaced the table while its rows were being read");
  }
}

std::string RedisTable::Position() const {
  return Reading([&](const GenerationRef& current) {
    const std::string position = PositionOf(*current, !!draft_);
    return draft_ ? Ownership::JobWord(OwnershipOf(head_.Read()).job()) : position;
  });
}

void RedisTable::SetGlobalStep(int64_t step) {
  if (enforcer_) enforcer_->SetGlobalStep(step);
}

// Unlike other writes it leaves a draft a draft, since evaluators and exports save too.
void RedisTable::RemoveExpired() {
  if (!enforcer_ || mode_ == Mode::kRead || !HasAnyColumn()) return;
  Reading([&](const GenerationRef& generation) { enforcer_->RemoveExpired(*generation); });
}

std::optional<PolicyState> RedisTable::GetPolicyState() const {
  if (!enforcer_ || !HasAnyColumn()) return std::nullopt;
  return Reading([&](const GenerationRef& generation) { return enforcer_->State(*generation); });
}

void RedisTable::RefuseToWrite() const {
  Fail(ErrorCode::kPermissionDenied, "it cannot be written, because its URL has mode=read");
}

}  // namespace tfra_compat::redis
