// A shard in GPU memory, behind tfra_gpu.h. This is host code: it owns memory and launches kernels.
//
// Layout. A row is a number, with a key and a level. One index finds own and base rows, and each
// column has a cell for every number. Only cells can be in pinned host memory.
//
// Phases. One call runs at a time, on one stream, as a series of launches. Each launch does one
// kind of thing: no kernel finds while another inserts, and no two groups write one cell. So rows
// need no locks, and the end of a launch is the only memory barrier.
//
// An update probes, elects one position for each missing key, and reserves all the memory that it
// needs. Only then does it add rows, sort the batch by row, apply the rule and evict. So a failed
// update changes nothing. Row numbers come from stable sorts, so equal calls give equal tables.
//
// Waiting for the device would leave it idle until the next launch. So a find does not wait, and an
// update keeps room for a batch of new rows and waits only when that is used up. Both need keys
// that were checked on the host.
//
// Decay is not lazy as in memory: Scale and Adam sweep all rows.
//
// Locks, in the order in which they are taken:
//   removal_  Held by a scan, and by whatever frees rows other than by eviction.
//   mutex_    Held while launching, and by a load. Guards all but the list of columns.

#ifndef GPU_TABLE_TABLE_H_
#define GPU_TABLE_TABLE_H_

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "gpu/kernels/update_kernels.h"
#include "gpu/table/column.h"
#include "gpu/table/rows.h"
#include "gpu/tfra_gpu.h"

namespace tfra_compat::gpu {

using backend::Stream;

class Table {
 public:
  class Load;  // load.h

  static constexpr int kMaxColumns = 64;
  static constexpr size_t kMaxRowBytes = 1 << 28;

  explicit Table(const tfra_gpu_config& config);

  tfra_gpu_stats Stats();
  tfra_gpu_clock Clock();
  int Attach(const std::string& name);
  bool IsInitialized(int column) const { return Attached(column).initialized; }

  void Find(Stream stream, int column, tfra_gpu_keys keys, char* rows, tfra_gpu_place rows_place,
            bool zeros_out_of_range = false);
  void Remove(Stream stream, tfra_gpu_keys keys);
  void Clear(Stream stream);

  // update.cc
  void Update(Stream stream, const tfra_gpu_request& request);
  void Scale(Stream stream, int column, double factor);

  // scan.cc
  void Scan(Stream stream, const std::vector<int>& columns, size_t rows_per_chunk,
            const tfra_gpu_visitor& visitor);

 private:
  class Scanner;
  using Columns = std::vector<Column*>;

  // How many rows a pass over the whole table takes at a time.
  static constexpr size_t kWindow = 1 << 18;

  [[nodiscard]] std::unique_lock<std::mutex> EnterUnsettled(Stream stream);
  // Also settles the rows.
  [[nodiscard]] std::unique_lock<std::mutex> Enter(Stream stream);
  Column& Attached(int column) const;
  Column& Initialized(int column) const;
  Columns InitializedColumns() const;
  DeviceKeys OnDevice(tfra_gpu_keys keys, bool needs_check = true);
  std::optional<size_t> RowLimit() const;

  // Makes room for the row numbers below `end` and for `keys` in all. Changes no row.
  void Reserve(size_t end, size_t keys, const Columns& columns);
  void Trim() noexcept;
  void ResetNewRows(size_t count, RowState level, const Columns& columns);
  // Gives every key a row on `level`. A new row reads in `columns` what its key did. Also readies
  // the workspace for evicting down to `limit`.
  Runs Claim(DeviceKeys keys, RowState level, const Columns& columns, std::optional<size_t> limit);
  void DropAllRows();

  // Whether all of these keys could be new. It waits if it has to make the room.
  bool MakeRoomFor(size_t keys, const Columns& columns);
  Runs ClaimForUpdate(DeviceKeys keys, std::optional<size_t> limit);
  OperandView OperandsOf(const tfra_gpu_request& request);
  void ScaleColumn(Column& column, float factor);

  const ShardSpec spec_;
  std::mutex removal_, mutex_;
  Device device_;
  Workspace work_;
  Rows rows_;
  bool has_every_base_row_ = false;
  bool has_no_room_to_spare_ = false;
  uint64_t new_keys_ = 0;  // Apart from those that Rows::AddMissing added.

  std::mutex attaching_;
  std::array<std::unique_ptr<Column>, kMaxColumns> columns_;
  std::atomic<int> column_count_{0};
};

}  // namespace tfra_compat::gpu

#endif  // GPU_TABLE_TABLE_H_
