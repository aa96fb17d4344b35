// Restores and clears a table that a program holds directly, while other jobs go on using it.

#include <numeric>

#include "kernels/redis/builder.h"
#include "kernels/redis/redis_table.h"

namespace tfra_compat::redis {

// Builds a draft with the columns of the live table and none of its rows. It takes the head's lock
// only to publish, so jobs can start meanwhile.
class RedisTable::Refill final : public Replacement {
 public:
  Refill(RedisTable& table, Purpose purpose)
      : table_(table), head_(table.head_), purpose_(purpose) {
    head_.CollectLeftovers();
    WithLive([&](const GenerationRef& live) {
      Builder::Kept kept{live, std::vector<int>(live->columns.size())};
      std::iota(kept.columns.begin(), kept.columns.end(), 0);
      kept.at_most = live->base_rows == BaseRows::kInitial ? Content::kInitialRows : Content::kPool;
      Start(std::move(kept));
    });
    if (!builder_) FailingIfLost(head_, [&] { Start({}); });
  }

  ~Refill() override {
    if (built_ && !was_offered_) head_.DiscardDraft(built_->name.id);
  }

  void AddColumn(ColumnId id, const Pool& pool, const RowChunk* initial_rows) override {
    const std::string& name = table_.columns_[id].name;
    if (builder_->generation().ColumnNamed(name)) return;
    builder_->Add({name, pool, Content::kData});
    if (initial_rows) Put(id, *initial_rows);
  }

  void Put(ColumnId id, const RowChunk& chunk) override {
    FailingIfLost(head_, [&] { builder_->Put({table_.columns_[id].name}, chunk); });
  }

  void Contains(Keys keys, bool* found) const override {
    FailingIfLost(head_, [&] { ContainsIn(builder_->generation(), keys, found); });
  }

  void Prepare() override {
    structure_ = std::unique_lock(table_.structure_);
    lock_.emplace(head_);
    // Other jobs may have added slots.
    WithLive([&](const GenerationRef& live) {
      for (const Generation::Column& column : live->columns) {
        if (!builder_->generation().ColumnNamed(column.name)) builder_->Add(column);
      }
    });
    builder_->MarkAllWritten();
    FailingIfLost(head_, [&] { built_ = builder_->Finish(); });
  }

  void Publish(bool is_last) override {
    Head::State state = head_.Read();
    const std::string& restored = state.restored();
    // Another job that resumed has been faster, and may be training already.
    if (purpose_ == Purpose::kResume && !restored.empty() && restored != table_.restored_before_ &&
        !state.IsHalfRestored()) {
      if (const GenerationRef live = head_.OpenLive(state, table_.spec_)) {
        return table_.Adopt(live, state);
      }
    }
    Head::Fields edits = {{Head::kHalfRestored, is_last ? "" : "1"}};
    if (purpose_ != Purpose::kClear) edits[Head::kRestored] = built_->name.id;
    was_offered_ = true, is_marked_ = !is_last;
    table_.MakeLive(*lock_, built_, std::move(edits));
  }

  void Finish() override {
    if (is_marked_) lock_->Edit({{Head::kHalfRestored, ""}});
  }

 private:
  void Start(Builder::Kept kept) {
    auto builder = std::make_unique<Builder>(head_, table_.spec_, std::move(kept),
                                             std::vector<Generation::Column>(), false);
    builder->Begin();
    builder_ = std::move(builder);
  }

  // Does nothing if Redis has lost the table, or what `work` needs of it: this is what mends it.
  // For the same reason the generation comes without this Session's history.
  template <typename Work>
  void WithLive(Work&& work) {
    for (std::string failed, live; !(live = head_.Read().live()).empty() && live != failed;) {
      try {
        return work(Generation::Open(head_.client(), {head_.key(), live}, table_.spec_));
      } catch (Stale) {
        failed = live;
      }
    }
  }

  RedisTable& table_;
  const Head& head_;
  const Purpose purpose_;
  std::unique_ptr<Builder> builder_;
  GenerationRef built_;
  std::unique_lock<SharedMutex> structure_;
  std::optional<Head::Lock> lock_;
  bool was_offered_ = false, is_marked_ = false;
};

std::unique_ptr<Replacement> RedisTable::BeginReplacement(Replacement::Purpose purpose) {
  if (mode_ == Mode::kRead) RefuseToWrite();
  return std::make_unique<Refill>(*this, purpose);
}

bool RedisTable::ResumeFromLiveRows(const std::string& position) {
  const std::lock_guard structure(structure_);
  for (;;) {
    Head::State state = head_.ReadWhenWhole();
    restored_before_ = state.restored();
    const GenerationRef live = head_.OpenLive(state, spec_);
    if (!live) return false;
    try {
      if (live->Stats().own_rows == 0) return false;
      if (mode_ != Mode::kRead) {
        CheckResumable(*live, state, position);
        CheckNotTakenBack(state, known());
        CheckNothingLost(*live, state);
      }
      Adopt(live, state);
      return true;
    } catch (Stale) {
      if (head_.Read().live() == live->name.id) FailLost(head_);
    }
  }
}

}  // namespace tfra_compat::redis
