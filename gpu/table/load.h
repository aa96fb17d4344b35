// Replaces columns of a Table, level by level, and leaves the others reading as they did.

#ifndef GPU_TABLE_LOAD_H_
#define GPU_TABLE_LOAD_H_

#include <mutex>
#include <vector>

#include "gpu/table/table.h"

namespace tfra_compat::gpu {

class Table::Load {
 public:
  Load(Table& table, Stream stream, const tfra_gpu_plan& plan);
  ~Load();

  void PutClock(const tfra_gpu_clock& clock);
  void Put(const std::vector<int>& columns, const tfra_gpu_chunk& chunk);
  void Commit();

 private:
  void Reserve(const tfra_gpu_plan& plan, bool dense, Column::Content others_hold);
  void DropRowsThatNobodyNeeds(Column::Content others_hold);
  void AddEveryBaseRow();
  void ResetLevel(const Column& column, RowState level);
  void RebaseOwnRows();
  void Resume();

  Table& table_;
  Device& device_;
  Workspace& work_;
  Rows& rows_;
  const Stream stream_;
  const std::lock_guard<std::mutex> removal_;
  const std::unique_lock<std::mutex> lock_;
  Columns loading_, others_, all_;
  bool rebased_ = false, committed_ = false;
};

}  // namespace tfra_compat::gpu

#endif  // GPU_TABLE_LOAD_H_
