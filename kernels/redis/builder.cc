#include "kernels/redis/builder.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "kernels/redis/row_edit.h"

namespace tfra_compat::redis {
namespace {

// Enough that the rows fit into the roots, where one round trip finds them, with some room to grow.
int64_t BucketsFor(const ShardSpec& spec, const Builder::Kept& kept, size_t columns, size_t rows) {
  if (!kept.columns.empty() && kept.at_most == Content::kData) {
    const ShardStats stats = kept.from->Stats();
    rows = std::max({rows, stats.base_rows, stats.own_rows});
  }
  return (rows + rows / 8) / Generation::RowsPerPage(spec, kept.columns.size() + columns) + 1;
}

}  // namespace

Builder::Builder(const Head& head, const ShardSpec& spec, Kept kept,
                 std::vector<Generation::Column> loaded, bool has_base_data, size_t rows)
    : head_(head),
      kept_(std::move(kept)),
      has_base_data_(has_base_data),
      generation_(std::make_shared<Generation>(
          head.client(),
          GenerationName::New(*head.client(), head.key(),
                              BucketsFor(spec, kept_, loaded.size(), rows)),
          spec)) {
  head.ShareHistory(*generation_);
  std::vector<Generation::Column>& columns = generation_->columns;
  if (!kept_.columns.empty()) {
    for (Pool& pool : CurrentPools(*kept_.from, kept_.columns)) {
      const Generation::Column& old = kept_.from->columns[kept_.columns[columns.size()]];
      columns.push_back({old.name, std::move(pool), std::min(old.content, kept_.at_most)});
      kept_content_ = std::max(kept_content_, columns.back().content);
    }
  }
  for (Generation::Column& column : loaded) Add(std::move(column));
  keeps_usage_ = kept_content_ == Content::kData && spec.policy.RanksRows() &&
                 kept_.from->spec.policy.RanksRows();
  if (keeps_usage_) ledger_ = PolicyLedger(PolicyLedger::Read(*kept_.from).State());
}

void Builder::SetPolicyState(const PolicyState& state) {
  ledger_ = PolicyLedger(state);
  keeps_usage_ = false;
}

void Builder::Add(Generation::Column column) {
  if (generation_->columns.size() == Generation::kMaxColumns) {
    Fail(ErrorCode::kResourceExhausted, "a table holds at most ", Generation::kMaxColumns - 1,
         " slots");
  }
  generation_->columns.push_back(std::move(column));
}

void Builder::MarkAllWritten() {
  for (Generation::Column& column : generation_->columns) column.content = Content::kData;
}

Builder::~Builder() {
  if (generation_ && has_begun_) head_.DiscardDraft(generation_->name.id);
}

// Not in the constructor, so that a failure still cleans up.
void Builder::Begin() {
  if (Clock::now() > touched_ + Head::kTouchEvery || !has_begun_) {
    head_.TouchDraft(generation_->name.id);
    touched_ = Clock::now();
  }
  if (std::exchange(has_begun_, true)) return;
  generation_->CreatePages();
  if (kept_content_ != Content::kPool) CopyKept(Reach::kBaseRows);
  // Rows that no kept column has written are initial rows again, unless some were removed.
  const bool keeps_data =
      kept_content_ == Content::kData
          ? kept_.from->base_rows == BaseRows::kData
          : kept_content_ != Content::kPool && base_rows_copied_ < generation_->spec.rows();
  if (keeps_data || has_base_data_) generation_->base_rows = BaseRows::kData;
}

void Builder::CopyKept(Reach level) {
  std::vector<int> places(kept_.columns.size());
  std::iota(places.begin(), places.end(), 0);
  const size_t rows_per_chunk = (4 << 20) / (places.size() * generation_->spec.row_bytes());
  ScanLevel(*kept_.from, level, kept_.columns, keeps_usage_, rows_per_chunk,
            [&](const RowChunk& chunk) {
              if (level == Reach::kBaseRows) base_rows_copied_ += chunk.keys.size;
              Begin();
              Write(places, chunk);
            });
}

// Once the base level is complete: own rows take their cells in the loaded columns from it.
void Builder::CopyOwnRowsOnce() {
  if (std::exchange(has_own_rows_, true)) return;
  if (kept_content_ == Content::kData) CopyKept(Reach::kOwnRows);
}

void Builder::Put(const std::vector<std::string>& names, const RowChunk& chunk) {
  const auto is_declared = [&](int64_t key) { return key >= 0 && key < generation_->spec.rows(); };
  Begin();
  if (chunk.level == Level::kOwn) {
    CopyOwnRowsOnce();
  } else if (has_own_rows_ || !std::all_of(chunk.keys.begin(), chunk.keys.end(), is_declared)) {
    Fail(ErrorCode::kInvalidArgument, "base rows must be in range, and come before own rows");
  }
  std::vector<int> columns;
  for (const std::string& name : names) columns.push_back(generation_->ColumnNamed(name).value());
  Write(columns, chunk);
}

void Builder::Write(const std::vector<int>& columns, const RowChunk& chunk) {
  const bool own = chunk.level == Level::kOwn;
  if (!own && chunk.keys.size > 0) {
    generation_->base_rows = std::max(generation_->base_rows, BaseRows::kInitial);
  }
  const size_t row_bytes = generation_->spec.row_bytes();
  const DistinctKeys distinct(chunk.keys);
  const auto fill = [&](size_t number, bool exists, char* cells, Usage& usage) {
    uint32_t last = distinct.first(number);
    while (distinct.next()[last] != kEndOfChain) last = distinct.next()[last];
    for (size_t c = 0; c < columns.size(); ++c) {
      std::memcpy(cells + columns[c] * row_bytes, chunk.values[c] + last * row_bytes, row_bytes);
    }
    if (chunk.usage) usage = ledger_.Fitted(chunk.usage[last], generation_->spec.policy);
    if (!chunk.usage && !exists) usage = ledger_.Fresh();
    return true;
  };
  RowEdit(distinct.keys(), own ? Reach::kAny : Reach::kBaseRows).Run(*generation_, fill);
}

std::shared_ptr<Generation> Builder::Finish() {
  Begin();
  CopyOwnRowsOnce();
  generation_->SaveLayout();
  if (generation_->spec.policy.RanksRows()) ledger_.Create(*generation_);
  generation_->CheckHistory();
  return std::move(generation_);
}

}  // namespace tfra_compat::redis
