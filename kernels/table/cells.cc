#include "kernels/table/cells.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/table/pages.h"

namespace tfra_compat {

// Places cost an update one more read, so they must save an eighth.
bool Cells::PaysToPack(size_t stored, size_t rows) const {
  return stored * row_bytes_ + rows * sizeof(Row) <= rows * row_bytes_ / 8 * 7;
}

void Cells::SetPlaces(Block block) noexcept {
  places_ = std::move(block);
  ForEachArray([&](RowArray& array) { array.places_ = places(); });
}

void Cells::CopyPlace(Row to, Row from) noexcept {
  ForEachArray([&](RowArray& array) {
    std::memcpy(array.AtPlace(to), array.AtPlace(from), array.item_bytes_);
  });
}

void Cells::Store(Row row) {
  if (IsStored(row)) return;
  const Row place = NextPlace(row);
  ForEachArray([&](RowArray& array) { array.ReservePlaces(place + size_t{1}); });
  CopyPlace(place, 0);
  PlaceOf(row) = place;
  ++stored_;
}

void Cells::StoreAll() {
  if (!is_packed()) return;
  Reopen();
  Unpack();
  is_open_ = false;
}

void Cells::AddStamps(size_t issued_rows) {
  auto stamps = std::make_unique<RowArray>(budget_, sizeof(double));
  stamps->Reserve(issued_rows);
  if (start() != kNoRow) {
    const size_t count = (is_packed() && !is_spread_ ? stored_ : run_rows()) + 1;
    stamps->SetRun(start(), stamps->NewBlock(count), count);
    stamps->places_ = places();
  }
  stamps_ = std::move(stamps);
}

void Cells::Reserve(size_t rows) {
  ForEachArray([&](RowArray& array) { array.Reserve(rows); });
}

void Cells::Trim(size_t rows) noexcept {
  ForEachArray([&](RowArray& array) { array.Trim(rows); });
}

Cells::Run Cells::ReserveRun(Row start, bool has_constant, bool with_stamps) const {
  const size_t rows = kNoRow - start;
  Run run{start, {}, {}, {}};
  if (values_.block_places_ != rows + 1) run.values = values_.NewBlock(rows + 1);
  if (with_stamps && stamps_) run.stamps = stamps_->NewBlock(rows + 1);
  if (has_constant && PaysToPack(0, rows)) run.places = Block(budget_, rows * sizeof(Row));
  return run;
}

void Cells::Recycle(Run& run) noexcept {
  if (!run.values.data()) run.values = values_.SetRun(kNoRow, {}, 0);
  DropRun();
}

void Cells::BeginRun(Run run, const char* constant) noexcept {
  const size_t count = kNoRow - run.start + size_t{1};
  values_.SetRun(run.start, std::move(run.values), count);
  if (stamps_) stamps_->SetRun(run.start, std::move(run.stamps), count);
  SetPlaces(std::move(run.places));
  if (is_packed()) std::memcpy(values_.AtPlace(0), constant, row_bytes_);
  stored_ = last_stored_ = prefaulted_bytes_ = 0;
  is_spread_ = false;
  is_open_ = came_in_order_ = true;
}

void Cells::Reopen() {
  if (!is_packed()) return;
  if (!is_spread_) {
    const size_t rows = run_rows();
    Block blocks[] = {values_.NewBlock(rows + 1), stamps_ ? stamps_->NewBlock(rows + 1) : Block()};
    Block* block = blocks;
    ForEachArray([&](RowArray& array) {
      const size_t bytes = array.item_bytes_;
      std::memcpy(block->data(), array.AtPlace(0), bytes);
      for (size_t i = 0; i < rows; ++i) {
        if (const Row place = places()[i]) {
          std::memcpy(block->data() + (i + 1) * bytes, array.AtPlace(place), bytes);
        }
      }
      array.SetRun(start(), std::move(*block++), rows + 1);
    });
    for (size_t i = 0; i < rows; ++i) places()[i] = places()[i] != 0 ? i + 1 : 0;
  }
  is_open_ = is_spread_ = true;
}

// While cells fill the block from the front, only as far again as they have come.
void Cells::PrefaultAhead() noexcept {
  const size_t all = values_.block_places_ * row_bytes_;
  const bool from_front = is_packed() && !is_spread_;
  const size_t used = from_front ? stored_ * row_bytes_ : 0;
  if (!is_open_ || prefaulted_bytes_ >= (from_front ? std::min(all, used + used / 2) : all)) return;
  prefaulted_bytes_ = from_front ? std::min(all, 2 * used) : all;
  const size_t first = used / kHugePage * kHugePage;
  try {
    prefaulter_.emplace(
        Prefaulter::Spans{{values_.block_.data() + first, prefaulted_bytes_ - first}});
  } catch (const std::bad_alloc&) {
    // It only saves time.
  }
}

// The first bytes nearly always decide, and a packed cell has more than a place has.
bool Cells::IsBlank(const char* value) const {
  const char* blank = values_.block_.data();
  return std::memcmp(value, blank, sizeof(Row)) == 0 && std::memcmp(value, blank, row_bytes_) == 0;
}

void Cells::GivePlace(Row row) noexcept {
  came_in_order_ &= std::exchange(last_stored_, row) < row;
  // Spreading cells that came in no order reads them in none, so it is done while they are few.
  if (!came_in_order_ && !is_spread_ && stored_ > run_rows() / 8) Spread();
  PlaceOf(row) = NextPlace(row);
  ++stored_;
}

void Cells::Put(Row row, const char* value, double stamp) noexcept {
  if (!IsStored(row)) {
    if (stamp == 0 && IsBlank(value)) return;
    GivePlace(row);
  }
  CopyRow(values_.At(row), value, row_bytes_);
  if (stamps_) stamps_->As<double>(row) = stamp;
}

// A column that is being loaded has no stamps, and its block has room for every place.
void Cells::PutInRun(const int64_t* indices, size_t count, const char* values) noexcept {
  const size_t bytes = row_bytes_;
  char* const block = values_.block_.data();
  const Row* const given = places();
  for (const int64_t *index = indices, *end = index + count; index != end;
       ++index, values += bytes) {
    if (given && given[*index] == 0) {
      if (IsBlank(values)) continue;
      GivePlace(start() + *index);
    }
    CopyRow(block + (given ? given[*index] : *index + 1) * bytes, values, bytes);
  }
}

void Cells::EndLoad() noexcept {
  prefaulter_.reset();
  if (!std::exchange(is_open_, false) || !is_packed()) return;
  if (!PaysToPack(stored_, run_rows())) return Unpack();
  if (is_spread_) Gather();
  ForEachArray([&](RowArray& array) { array.ShrinkBlock(stored_ + 1); });
}

void Cells::DropRun() noexcept {
  ForEachArray([](RowArray& array) { array.SetRun(kNoRow, {}, 0); });
  SetPlaces({});
  is_open_ = false;
}

void Cells::Spread() noexcept {
  is_spread_ = true;
  if (came_in_order_ && stored_ == run_rows()) return;
  const auto source = [this](Row place) -> Row& { return places()[place - 1]; };
  // A cell that moves to a free place frees its own for the next.
  for (size_t free = run_rows(); free > stored_; --free) {
    for (Row to = free; source(to) != 0;) {
      const Row from = std::exchange(source(to), to);
      CopyPlace(to, from);
      to = from;
    }
  }
  // The others wait for each other in circles.
  for (size_t first = 1; first <= stored_; ++first) {
    if (source(first) == 0) continue;
    for (Row to = first, from; (from = std::exchange(source(to), to)) != first; to = from) {
      ForEachArray([&](RowArray& array) {
        char* cell = array.AtPlace(to);
        std::swap_ranges(cell, cell + array.item_bytes_, array.AtPlace(from));
      });
    }
  }
}

// The inverse of Spread.
void Cells::Gather() noexcept {
  Row last = 0;
  for (Row *place = places(), *end = place + run_rows(); place != end; ++place) {
    if (*place == 0 || *place == ++last) continue;
    CopyPlace(last, std::exchange(*place, last));
  }
  is_spread_ = false;
}

// The block must have room for all rows.
void Cells::Unpack() noexcept {
  if (!is_spread_) Spread();
  for (size_t i = 0, rows = run_rows(); i < rows; ++i) {
    if (places()[i] == 0) CopyPlace(i + 1, 0);
  }
  SetPlaces({});
}

}  // namespace tfra_compat
