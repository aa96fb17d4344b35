#include "gpu/trial.h"

#include <numeric>
#include <vector>

#include "gpu/gpu_storage.h"
#include "gpu/table/obstacles.h"

namespace tfra_compat::gpu {
namespace {

// The keys repeat, so the update sorts and sums them, and some rows stay unwritten. All values are
// whole numbers, which floats add exactly in any order.
bool GivesTheRightRows(int device) {
  constexpr size_t kRows = 400, kWritten = 300, kUpdates = 1000, kWidth = 11;
  const ShardSpec spec{
      Geometry(kRows, 1, Strategy::kDiv), 0, ValueType::kFloat32, kWidth, false, false};
  GpuStorage table(spec, {device});
  const ColumnId column = table.Attach("trial");
  table.BeginLoad({{{column, std::nullopt}}})->Commit();

  std::vector<int64_t> keys;
  std::vector<float> operands, expected(kRows * kWidth);
  for (size_t i = 0; i < kUpdates; ++i) {
    keys.push_back(i * 7 % kWritten);
    for (size_t element = 0; element < kWidth; ++element) {
      operands.push_back(1 + i + element);
      expected[keys.back() * kWidth + element] += operands.back();
    }
  }
  const char* const bytes = reinterpret_cast<const char*>(operands.data());
  table.Update(
      {{Rule::kAdd}, {column}, {keys.data(), kUpdates}, bytes, kWidth * sizeof(float), kWidth},
      nullptr);

  std::vector<float> found(expected.size(), -1);
  std::iota(keys.begin(), keys.end(), 0);
  table.Find(column, {keys.data(), kRows}, reinterpret_cast<char*>(found.data()), nullptr);
  return found == expected && table.Stats().own_rows == kWritten;
}

std::optional<Obstacle> Try(int device) {
  if (auto obstacle = FindObstacle(device, backend::Open(device))) return obstacle;
  try {
    if (GivesTheRightRows(device)) return std::nullopt;
    return Malfunction(device, "gives wrong rows");
  } catch (const TableError& error) {
    if (error.code() == ErrorCode::kResourceExhausted) return NoFreeMemory(device);
    // After the cause comes advice for a job that has lost its rows.
    const std::string text = error.what();
    return Malfunction(device, "fails: " + text.substr(0, text.find(". ")));
  }
}

}  // namespace
}  // namespace tfra_compat::gpu

const char* TfraCompatTryGpu(int device) {
  thread_local std::string report;
  const auto obstacle = tfra_compat::gpu::Try(device);
  report = obstacle ? obstacle->cause + "\n" + obstacle->remedy : "";
  return report.c_str();
}
