#include "kernels/redis/writes.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "kernels/redis/page_scan.h"
#include "kernels/redis/page_writer.h"
#include "kernels/redis/scripts.h"
#include "kernels/table/requests.h"

namespace tfra_compat::redis {
namespace {

[[noreturn]] void FailHalfWay() {
  Fail(ErrorCode::kDataLoss, "Redis lost or replaced the table during a step on all its rows");
}

// The arithmetic of a request, on one row at a time.
class Arithmetic {
 public:
  Arithmetic(const ShardSpec& spec, const UpdateRequest& request, const std::vector<int>& columns)
      : spec_(spec), request_(request), columns_(columns), kernels_(KernelsFor(spec.type)) {}

  // Applies the operands at `first` and along its chain.
  void Apply(uint32_t first, const uint32_t* next, char* cells) const {
    const Operands operands{request_.operands, request_.operand_stride, request_.operand_width,
                            request_.sum_duplicates ? next : nullptr};
    for (uint32_t at = first; at != kEndOfChain; at = operands.next ? kEndOfChain : next[at]) {
      RowWork work{{}, at};
      Point(work.cells, cells + (request_.offsets ? request_.offsets[at] * SizeOf(spec_.type) : 0));
      kernels_.apply(request_.settings, operands, &work, 1);
    }
  }

  // Adam's step for a row whose moments have decayed. Returns whether it was large enough to count.
  bool Move(char* cells) const {
    MovingRow row{{}, {1, 1}, false};
    Point(row.cells, cells);
    kernels_.move(request_.settings, spec_.width, &row, 1);
    return row.still_moving;
  }

 private:
  void Point(char** pointers, char* cells) const {
    for (const int column : columns_) *pointers++ = cells + column * spec_.row_bytes();
  }

  const ShardSpec& spec_;
  const UpdateRequest& request_;
  const std::vector<int>& columns_;
  const RowKernels kernels_;
};

// Any job may have given a row momentum, so this has to read them all.
void MoveOtherRows(const Generation& generation, const Arithmetic& arithmetic,
                   const DistinctKeys& batch) {
  const int base_pages = generation.name.buckets();
  for (const bool base : {true, false}) {
    if (base && generation.base_rows != BaseRows::kData) continue;
    std::vector<int64_t> keys = base ? KeysIn(generation, 0, base_pages)
                                     : KeysIn(generation, base_pages, generation.name.roots());
    const auto has_moved = [&](int64_t key) {
      return batch.NumberOf(key) != kEndOfChain && (!base || generation.UpdatesBaseRow(key));
    };
    keys.erase(std::remove_if(keys.begin(), keys.end(), has_moved), keys.end());
    for (size_t first = 0; first < keys.size(); first += kRowsPerCommand) {
      RowEdit({&keys[first], std::min(kRowsPerCommand, keys.size() - first)},
              base ? Reach::kBaseRows : Reach::kOwnRows)
          .Run(generation, [&](size_t, bool exists, char* cells, Usage&) {
            return exists && arithmetic.Move(cells);
          });
    }
  }
}

}  // namespace

void RemoveRows(const Generation& generation, Keys keys) {
  PageWriter writer(generation);
  for (size_t first = 0; first < keys.size; first += kRowsPerCommand) {
    std::map<int, std::vector<int64_t>> pages;
    for (const int64_t key :
         Keys{keys.data + first, std::min(kRowsPerCommand, keys.size - first)}) {
      pages[generation.OwnPageOf(key)].push_back(key);
      if (generation.ReadsBaseData(key)) {
        pages[generation.BasePageOf(key)].push_back(generation.BaseKeyOf(key));
      }
    }
    for (int depth = 0; !pages.empty(); ++depth) {
      const auto asked = std::exchange(pages, {});
      for (const auto& [page, of_page] : asked) {
        Command& command = writer.Begin(scripts::kRemoveRows, page);
        for (const int64_t key : of_page) command.AddBytesOf(key);
      }
      writer.Send([&](int page, std::string_view answer) {
        const Branches branches(answer.substr(1));
        if (!branches) return;
        for (const int64_t key : asked.at(page)) {
          pages[branches.first + BranchOf(key, depth)].push_back(key);
        }
      });
    }
  }
}

void ScaleColumns(const Generation& generation, const std::map<int, double>& factors) {
  constexpr double kLogOfZero = -800;  // Its exponential underflows to exactly 0.
  std::vector<double> steps(generation.columns.size());
  for (const auto& [column, factor] : factors) {
    steps[column] = factor > 0 ? std::log(factor) : kLogOfZero;
  }
  PageWriter writer(generation);
  std::vector<int> pages(generation.name.roots());
  std::iota(pages.begin(), pages.end(), 0);
  bool has_begun = false;
  try {
    // A page that becomes full only after this step hands it down with its clocks.
    while (!pages.empty()) {
      for (const int page : std::exchange(pages, {})) {
        writer.Begin(scripts::kAdvanceClocks, page)
            .Add({reinterpret_cast<const char*>(steps.data()), steps.size() * sizeof(double)});
      }
      writer.Send([&](int, std::string_view answer) {
        has_begun = true;
        const Branches branches(answer.substr(1));
        for (int i = 0; branches && i < kBranches; ++i) pages.push_back(branches.first + i);
      });
    }
  } catch (Stale) {
    if (has_begun) FailHalfWay();
    throw;
  }
}

void Updater::Run(const Generation& generation, const std::vector<int>& columns,
                  const Lookup* recent) {
  if (enforcer_) stamp_ = enforcer_->Begin(generation, request_);
  if (!is_applied_) Apply(generation, columns, recent);
  is_applied_ = true;
  if (enforcer_) enforcer_->Finish(generation, *stamp_, edit_.new_rows());
}

void Updater::Apply(const Generation& generation, const std::vector<int>& columns,
                    const Lookup* recent) {
  const RuleSettings& settings = request_.settings;
  const bool moves = MovesAbsentRows(settings.rule);
  if (moves && !generation.columns[columns[1]].pool.IsZero() &&
      static_cast<int64_t>(generation.Stats().base_rows) != generation.spec.rows()) {
    RefuseMovingPool(generation.columns[columns[1]].name);
  }
  generation.MarkWritten(columns);
  if (moves && !has_decayed_) {
    ScaleColumns(generation,
                 {{columns[1], settings.scalars[kBeta1]}, {columns[2], settings.scalars[kBeta2]}});
    has_decayed_ = true;
  }
  const Arithmetic arithmetic(generation.spec, request_, columns);
  const auto change = [&](size_t number, bool exists, char* cells, Usage& usage) {
    if (stamp_) stamp_->Apply(distinct_.keys().data[number], exists, usage);
    arithmetic.Apply(distinct_.first(number), distinct_.next(), cells);
    if (moves) arithmetic.Move(cells);
    return true;
  };
  edit_.Run(generation, change, moves ? nullptr : recent);
  try {
    if (moves) MoveOtherRows(generation, arithmetic, distinct_);
  } catch (Stale) {
    FailHalfWay();
  }
}

}  // namespace tfra_compat::redis
