// Loads columns into a draft or into the live table. The design is in redis_table.h.

#include <algorithm>

#include "kernels/redis/builder.h"
#include "kernels/redis/redis_table.h"
#include "kernels/redis/tfra_rows.h"

namespace tfra_compat::redis {

class RedisTable::Load final : public Loader {
 public:
  // With `clears`, the plan is empty, and the columns keep only their initial values.
  Load(RedisTable& table, LoadPlan plan, bool clears = false)
      : table_(table),
        head_(table.head_),
        structure_(table.structure_),
        plan_(std::move(plan)),
        clears_(clears) {
    for (const LoadPlan::Column& column : plan_.columns) {
      Column& own = table.columns_[column.id];
      is_first_ &= !own.initialized;
      has_data_ |= !column.initial_only;
      all_.push_back(&own);
    }
    // As opposed to what every job does at its start.
    is_assignment_ = clears || (has_data_ && !is_first_ && plan_.checkpoint_folder.empty());
    has_data_ |= !plan_.checkpoint_folder.empty() || IsBroadcast();
    if (table.mode_ == Mode::kRead && is_assignment_) table.RefuseToWrite();
  }

  ~Load() override {
    if (is_frozen_) base_->Thaw();
    for (Column* column : all_) {
      if (has_started_) column->initialized = committed_;
    }
  }

  void Start() {
    if (table_.mode_ != Mode::kRead) FailingIfLost(head_, [&] { ChooseBase(), Prepare(); });
    has_started_ = true;
  }

  void Put(const std::vector<ColumnId>& ids, const RowChunk& chunk) override {
    std::vector<std::string> names;
    RowChunk wanted{chunk.level, chunk.keys, {}};
    for (size_t c = 0; c < ids.size() && builder_; ++c) {
      if (!IsLoaded(table_.columns_[ids[c]].name)) continue;
      names.push_back(table_.columns_[ids[c]].name);
      wanted.values.push_back(chunk.values[c]);
    }
    if (names.empty()) return;
    if (IsLoaded(Generation::kWeights)) wanted.usage = chunk.usage;
    if (lock_) lock_->KeepAlive();
    FailingIfLost(head_, [&] { builder_->Put(names, wanted); });
  }

  void PutPolicyState(const PolicyState& state) override {
    if (!builder_ || !IsLoaded(Generation::kWeights)) return;
    builder_->SetPolicyState(state);
    saved_policy_ = state;
  }

  void Commit() override {
    if (table_.enforcer_) RestartClock();
    FailingIfLost(head_, [&] {
      if (builder_) {
        lock_ ? ReplaceLive() : ReplaceDraft();
      } else if (!loaded_.empty()) {
        AddColumns();
      }
    });
    committed_ = true;
  }

 private:
  bool IsBroadcast() const {
    return plan_.checkpoint_folder.empty() && !plan_.checkpoint_position.empty();
  }

  Provenance Source() const {
    return {plan_.checkpoint_folder, "", Ownership::JobIn(plan_.checkpoint_position),
            IsBroadcast()};
  }

  // A load may bring another global step, and the difference must not age the rows.
  void RestartClock() const {
    if (!builder_) return table_.enforcer_->Restart();
    table_.enforcer_->Restart(builder_->generation().name.id,
                              saved_policy_.value_or(builder_->policy_state()));
  }

  bool IsLoaded(const std::string& name) const {
    return std::any_of(loaded_.begin(), loaded_.end(), [&](auto& c) { return c.name == name; });
  }

  std::shared_ptr<Generation> ReopenBase() const {
    const auto base = Generation::Open(head_.client(), base_->name, table_.spec_);
    head_.ShareHistory(*base);
    return base;
  }

  // Takes the lock if the load is to change the live table.
  void ChooseBase() {
    head_.CollectLeftovers();
    const bool shares = table_.mode_ == Mode::kShare;
    state_ = head_.Read();
    if (state_.live().empty() && head_.client()->url().after_tfra) {
      RefuseIfTfraHasRows(*head_.client(), head_.table());
    }
    const auto is_mine = [&] {
      return !state_.live().empty() && state_.Get("owner") == head_.session();
    };
    if (shares || (!table_.draft_ && is_mine() && (table_.has_written_ || is_first_))) {
      lock_.emplace(head_);
      state_ = head_.Read();
      if (!shares && !is_mine()) lock_.reset();
    }
    if (table_.draft_) {
      base_ = table_.draft_->generation;
    } else if ((shares || is_mine()) && NeedsLiveTable()) {
      base_ = head_.OpenLive(state_, table_.spec_);
    }
    const std::string table_id = table_.known().table_id;
    const bool is_lost = !table_id.empty() && state_.Get("table") != table_id;
    const bool is_new_column = is_first_ && plan_.checkpoint_folder.empty();
    if ((clears_ && !lock_) || (is_lost && !table_.draft_ && is_new_column)) FailLost(head_);
  }

  // A whole restore does not, and so also mends a table of which Redis has lost a part.
  bool NeedsLiveTable() const {
    for (ColumnId id = 0; id < table_.column_count_; ++id) {
      const Column& column = table_.columns_[id];
      if (column.initialized && !std::count(all_.begin(), all_.end(), &column)) return true;
    }
    const auto keeps_pool = [](const LoadPlan::Column& column) { return !column.pool; };
    return table_.Joins() || clears_ ||
           std::any_of(plan_.columns.begin(), plan_.columns.end(), keeps_pool);
  }

  void Prepare() {
    bool brings_rows = plan_.has_base_data || clears_, replaces = false;
    for (LoadPlan::Column& column : plan_.columns) {
      const std::string& name = table_.columns_[column.id].name;
      const std::optional<int> place = base_ ? base_->ColumnNamed(name) : std::nullopt;
      if (place && table_.Joins() && !is_assignment_) continue;
      if (!column.pool) column.pool = place ? base_->columns[*place].pool : Pool(table_.spec_.type);
      const Content content = !column.initial_only    ? Content::kData
                              : column.every_base_row ? Content::kInitialRows
                                                      : Content::kPool;
      loaded_.push_back({name, std::move(*column.pool), content});
      brings_rows |= content != Content::kPool;
      replaces |= place.has_value();
    }
    Builder::Kept kept{base_, KeptColumns()};
    if (!kept.columns.empty() && !clears_) CheckBase();
    if (loaded_.empty() && !clears_) return table_.Adopt(base_, state_);

    if (kept.columns.size() + loaded_.size() > Generation::kMaxColumns) {
      Fail(ErrorCode::kResourceExhausted, "a table holds at most ", Generation::kMaxColumns - 1,
           " slots");
    }
    const bool only_adds = base_ && kept.columns.size() == base_->columns.size() && !replaces;
    if (only_adds && !brings_rows && (lock_ || table_.draft_) &&
        base_->HasRoomFor(kept.columns.size() + loaded_.size())) {
      return;
    }

    if (lock_ && !kept.columns.empty() && !clears_) {
      is_frozen_ = true;
      versions_ = base_->Freeze();
      // It may have had its first writes since it was opened.
      kept.from = base_ = ReopenBase();
    }
    if (clears_) {
      kept.at_most =
          base_->base_rows == BaseRows::kInitial ? Content::kInitialRows : Content::kPool;
    }
    ShardSpec spec = table_.spec_;
    if (table_.Joins() && base_) spec.policy = base_->spec.policy;
    builder_.emplace(head_, spec, std::move(kept), loaded_, plan_.has_base_data, ExpectedRows());
  }

  size_t ExpectedRows() const {
    const auto is_dense = [](const LoadPlan::Column& column) { return column.every_base_row; };
    const bool has_all = std::any_of(plan_.columns.begin(), plan_.columns.end(), is_dense);
    return std::max<size_t>(plan_.own_rows, has_all ? table_.spec_.rows() : plan_.sparse_base_rows);
  }

  // What a load keeps must not pass for mended.
  void CheckBase() const {
    if (table_.draft_) return void(base_->CheckHistory());
    if (table_.Joins() && !IsBroadcast()) {
      table_.CheckResumable(*base_, state_, plan_.checkpoint_position);
    }
    table_.CheckNotTakenBack(state_, table_.known());
    table_.CheckNothingLost(*base_, state_);
  }

  // An owner keeps the columns of other jobs, which share its table, unless it replaces all its
  // own.
  std::vector<int> KeptColumns() const {
    std::vector<int> kept;
    bool keeps_own = table_.Joins() || clears_;
    for (size_t c = 0; base_ && c < base_->columns.size(); ++c) {
      const std::string& name = base_->columns[c].name;
      if (IsLoaded(name)) continue;
      kept.push_back(c);
      for (ColumnId id = 0; id < table_.column_count_; ++id) {
        keeps_own |= table_.columns_[id].initialized && table_.columns_[id].name == name;
      }
    }
    return keeps_own ? kept : std::vector<int>();
  }

  // Rows need no change: a column for which a record has no cell reads its pool.
  void AddColumns() {
    if (lock_) lock_->Confirm();
    const auto wider = ReopenBase();
    const size_t first = wider->columns.size();
    for (Generation::Column& column : loaded_) {
      if (!wider->ColumnNamed(column.name)) wider->columns.push_back(std::move(column));
    }
    wider->SaveLayout(first);
    if (lock_) return table_.Adopt(wider, state_);
    table_.draft_->generation = wider;
  }

  void ReplaceLive() {
    const GenerationRef built = builder_->Finish();
    if (is_frozen_ && base_->Freeze() != versions_) {
      head_.DiscardDraft(built->name.id);
      Fail(ErrorCode::kUnreachable,
           "other jobs wrote to it while a column was being loaded, which ",
           "took longer than timeout_ms=. Nothing was replaced");
    }
    Head::Fields edits;
    if (state_.live().empty()) edits = Ownership(state_, head_.session(), Source()).AsOwner();
    if (!plan_.checkpoint_folder.empty() && IsLoaded(Generation::kWeights)) {
      edits[Head::kRestored] = built->name.id;
    }
    table_.MakeLive(*lock_, built, std::move(edits));
    is_frozen_ = false;
  }

  void ReplaceDraft() {
    Draft next{builder_->Finish()};
    const std::optional<Draft>& last = table_.draft_;
    const bool had_data = last ? last->has_data : base_ != nullptr;
    next.has_data = has_data_ || (had_data && next.generation->columns.size() > loaded_.size());
    const bool is_mine = state_.Get("owner") == head_.session();
    // A rank that waits for its rows may save first, and nobody means to read a rank's copy.
    next.is_ambiguous = !next.has_data && table_.mode_ == Mode::kOwn && !state_.live().empty() &&
                        !is_mine && !Ownership::IsCopy(state_);
    next.provenance = Source();
    if (!plan_.checkpoint_folder.empty()) {
      if (table_.spec_.shard == 0) next.seen = table_.LiveDigests(state_);
    } else if (next.has_data && last) {
      next.seen = last->seen;
      if (!IsBroadcast()) next.provenance = last->provenance;
      next.provenance.restored_from = last->provenance.restored_from;
      next.provenance.saved_to.clear();
    }
    table_.DropDraft();
    table_.draft_ = std::move(next);
    table_.has_written_ = false;
    // With nothing to overwrite, this is how a checkpoint moves into Redis.
    if (has_data_ && state_.live().empty()) table_.Publish(true);
    // At once, so that a rank that dies before its first step leaves a copy too.
    if (IsBroadcast() && is_mine && table_.draft_) table_.Publish(false);
  }

  RedisTable& table_;
  const Head& head_;
  const std::lock_guard<SharedMutex> structure_;
  LoadPlan plan_;
  const bool clears_;
  std::vector<Column*> all_;
  bool is_first_ = true, has_data_ = false, is_assignment_ = false;

  std::optional<Head::Lock> lock_;
  Head::State state_;
  GenerationRef base_;
  std::vector<Generation::Column> loaded_;  // Less those that a shared table already has.
  std::string versions_;
  std::optional<Builder> builder_;
  std::optional<PolicyState> saved_policy_;
  bool is_frozen_ = false, has_started_ = false, committed_ = false;
};

std::unique_ptr<Loader> RedisTable::BeginLoad(LoadPlan plan) {
  auto load = std::make_unique<Load>(*this, std::move(plan));
  load->Start();
  return load;
}

void RedisTable::Clear() {
  if (!HasAnyColumn()) return;
  Remove({});  // It is a write, with all that this takes.
  Load load(*this, {}, true);
  load.Start();
  load.Commit();
}

void RedisTable::DropDraft() noexcept {
  if (draft_ && !draft_->was_offered) head_.DiscardDraft(draft_->generation->name.id);
  draft_.reset();
}

}  // namespace tfra_compat::redis
