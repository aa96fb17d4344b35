// What only a table on the GPU does: device pointers, streams, digests, chunks and allocators.

#include <set>
#include <unordered_map>

#include "gpu/kernels/index_view.h"
#include "gpu/tests/on_device.h"
#include "gpu/trial.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/testing.h"

namespace tfra_compat::testing {
namespace {

tfra_gpu_request AddRequest(const DeviceArray<int64_t>& keys, const float* operands, size_t width) {
  static const UpdateRequest add{{Rule::kAdd}, {0}, {}, nullptr, 0, 0};
  tfra_gpu_request request = gpu::RequestOf(add);
  request.keys = keys.keys();
  request.operands = operands;
  request.operands_place = TFRA_GPU_ON_DEVICE;
  request.operand_stride = width * sizeof(float);
  request.operand_width = width;
  return request;
}

}  // namespace

TEST(GpuTakesDeviceMemoryAtAnyAlignmentOnAnyStream) {
  const backend::Stream streams[] = {NewStream(), NewStream()};
  for (const size_t shift : {0, 1, 2}) {
    const auto storage = OnGpu(Unsharded(100, 4));
    Initialize(*storage, "w", {1});
    const DeviceArray<int64_t> keys(Ids{-7, 5, -7});
    const DeviceArray<float> operands(Floats{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13}),
        out(14);
    const tfra_gpu_request request = AddRequest(keys, operands.data() + shift, 4);
    gpu::Check(tfra_gpu_update(storage->table(), streams[0], &request));
    gpu::Check(tfra_gpu_find(storage->table(), streams[1], 0, keys.keys(), out.data() + shift,
                             TFRA_GPU_ON_DEVICE));
    Floats expected(14);
    for (size_t i = 0; i < 4; ++i) {
      const float first = shift + i;
      expected[shift + i] = expected[shift + 8 + i] = 1 + first + (first + 8);
      expected[shift + 4 + i] = 1 + (first + 4);
    }
    EXPECT(out.Read(streams[1]) == expected);
  }
}

TEST(GpuRefusesBadKeysThatOnlyTheDeviceSees) {
  ShardSpec spec = Unsharded(10, 1);
  spec.negative_keys = false;
  const auto storage = OnGpu(spec);
  Initialize(*storage, "w", {1});
  const DeviceArray<int64_t> keys(Ids{4, -3, -5});
  const DeviceArray<float> values(Floats(3, 1));
  const tfra_gpu_request request = AddRequest(keys, values.data(), 1);
  EXPECT_ERROR("id -3", gpu::Check(tfra_gpu_update(storage->table(), TestStream(), &request)));
  EXPECT_ERROR("id -3", gpu::Check(tfra_gpu_find(storage->table(), TestStream(), 0, keys.keys(),
                                                 values.data(), TFRA_GPU_ON_DEVICE)));
  EXPECT(storage->Stats().own_rows == 0);
}

TEST(GpuMayLagManyUpdatesBehindTheHost) {
  constexpr size_t kBatch = 40, kWidth = 3;
  std::mt19937_64 random(7);
  const auto storage = OnGpu(Unsharded(100, kWidth));
  MemoryTable memory(storage->spec());
  for (Storage* table : {static_cast<Storage*>(&memory), static_cast<Storage*>(storage.get())}) {
    Initialize(*table, "w", {1, 2, 3, 4});
    Initialize(*table, "sum", {1});
  }
  // Made beforehand, because that waits.
  std::vector<Ids> batches(200, Ids(kBatch));
  std::vector<DeviceArray<int64_t>> on_device;
  for (Ids& ids : batches) {
    for (int64_t& id : ids) id = random() % 3000;
    on_device.emplace_back(ids);
  }
  const Floats gradients = RandomFloats(random, kBatch * kWidth);
  const DeviceArray<float> operands(gradients), found(batches.size() * kBatch * kWidth);
  Floats expected;
  for (size_t step = 0; step < batches.size(); ++step) {
    const Ids& ids = batches[step];
    const gpu::Call call{TestStream(), on_device[step].data(), TFRA_GPU_ON_DEVICE};
    UpdateRequest request{{Rule::kAdagrad, {0.5}, true},
                          {0, 1},
                          KeysOf(ids),
                          reinterpret_cast<const char*>(gradients.data()),
                          kWidth * sizeof(float),
                          kWidth,
                          nullptr,
                          true};
    memory.Update(request, nullptr);
    request.operands = reinterpret_cast<const char*>(operands.data());
    storage->UpdateAt(call, request, false);
    // Powers of two, so that it makes no difference when a row catches up.
    memory.Scale(0, step % 2 ? 2 : 0.5);
    storage->Scale(0, step % 2 ? 2 : 0.5);
    storage->FindAt(call, 0, KeysOf(ids), reinterpret_cast<char*>(found.data() + expected.size()));
    for (const float value : Find(memory, 0, ids)) expected.push_back(value);
  }
  EXPECT(storage->Stats().own_rows == memory.Stats().own_rows);
  EXPECT(found.Read() == expected);
}

TEST(GpuSpreadsAScalarOverWholeRows) {
  const auto storage = OnGpu(Unsharded(100, 9));
  Initialize(*storage, "w", {1});
  const DeviceArray<int64_t> keys(Ids{3, 3});
  const DeviceArray<float> scalar(Floats{2});
  tfra_gpu_request request = AddRequest(keys, scalar.data(), 9);
  request.operand_stride = 0;
  request.operand_is_scalar = true;
  gpu::Check(tfra_gpu_update(storage->table(), TestStream(), &request));
  EXPECT(Find(*storage, 0, {3}) == Floats(9, 5));
}

TEST(GpuTellsApartKeysWithOneDigestAndOneBucket) {
  // So few rows have fewer than 16 buckets, and four bits of a hash all but decide among them.
  std::unordered_map<uint64_t, int64_t> seen;
  Ids twins;
  for (int64_t key = 0; twins.size() < 4; ++key) {
    const uint64_t hash = gpu::HashOf(key);
    const auto [other, is_new] =
        seen.emplace(hash >> 60 << 32 | gpu::IndexView::DigestOf(hash, gpu::RowState::kOwn), key);
    if (!is_new) twins.insert(twins.end(), {other->second, key});
  }
  const auto storage = OnGpu(Unsharded(10, 1));
  Initialize(*storage, "w", {0});
  Update(*storage, {Rule::kAssign}, {0}, {twins[0], twins[2]}, {1, 3});
  EXPECT(Find(*storage, 0, twins) == Floats{1, 0, 3, 0});
  Update(*storage, {Rule::kAdd}, {0}, twins, {0, 2, 0, 4});
  EXPECT(Find(*storage, 0, twins) == Floats{1, 2, 3, 4});
  storage->Remove(KeysOf({twins[0], twins[3]}));
  EXPECT(Find(*storage, 0, twins) == Floats{0, 2, 3, 0});
}

TEST(GpuKeepsWideRowsApartOverManyChunks) {
  constexpr size_t kWidth = (2 << 20) + 1;  // Two rows fill the largest chunk.
  const auto storage = OnGpu(Unsharded(10, kWidth), 40 << 20);
  Initialize(*storage, "w", {0});
  for (int key = 0; key < 7; ++key)
    Update(*storage, {Rule::kAssign}, {0}, {key}, Floats(kWidth, key + 1));
  for (int key = 0; key < 7; ++key) EXPECT(Find(*storage, 0, {key}) == Floats(kWidth, key + 1));
  EXPECT(StatsOf(*storage).spilled_bytes == 4 * kWidth * sizeof(float));
}

TEST(GpuScansARestoredTableInTheOrderOfItsCheckpoint) {
  std::mt19937_64 random(5);
  const auto first = OnGpu(Unsharded(10, 1)), second = OnGpu(Unsharded(10, 1));
  for (Storage* table : {first.get(), second.get()}) Initialize(*table, "w", {0});
  for (int step = 0; step < 4; ++step) {
    Ids ids(3000);
    for (int64_t& id : ids) id = random() % 9000;
    Update(*first, {Rule::kAdd}, {0}, ids, Floats(ids.size(), 1));
    first->Remove({ids.data(), 2000});
  }
  std::vector<Ids> saved, saved_again;
  {
    const auto loader = second->BeginLoad({{{0, std::nullopt, false, false}}});
    first->Scan({0}, 700, [&](const RowChunk& chunk) {
      saved.emplace_back(chunk.keys.begin(), chunk.keys.end());
      loader->Put({0}, chunk);
    });
    loader->Commit();
  }
  second->Scan({0}, 700, [&](const RowChunk& chunk) {
    saved_again.emplace_back(chunk.keys.begin(), chunk.keys.end());
  });
  EXPECT(saved.size() > 2 && saved == saved_again);
  EXPECT_ERROR("disk",
               first->Scan({0}, 9, [](const RowChunk&) { Fail(ErrorCode::kDataLoss, "disk"); }));
  first->Clear();
  EXPECT(first->Stats().bytes < 200);
}

TEST(GpuChangesNothingWhenMemoryRunsOut) {
  for (size_t limit = 20 << 10; limit < 200 << 10; limit += 13 << 10) {
    const auto storage = OnGpu(Unsharded(1 << 30, 8), limit / 4, limit);
    const std::vector<ColumnId> columns = {Initialize(*storage, "w", {1, 2}),
                                           Initialize(*storage, "sum", {1})};
    Ids ids;
    Floats before;
    std::string error = "no error";
    while (error == "no error") {
      ids = Range(ids.size() + 70);
      before = Find(*storage, 0, ids);
      error = ErrorOf([&] {
        Update(*storage, {Rule::kAdagrad, {1}, true}, columns, ids, Floats(ids.size() * 8, 1));
      });
    }
    EXPECT(error.find("out of memory") != std::string::npos);
    EXPECT_ERROR("out of memory", storage->BeginLoad({{{0, std::nullopt, true, false}}, true}));
    EXPECT(Find(*storage, 0, ids) == before && storage->Stats().own_rows == ids.size() - 70);
    Update(*storage, {Rule::kAssign}, {0}, {0}, Floats(8, 7));
    EXPECT(Find(*storage, 0, {0}) == Floats(8, 7));
  }
}

TEST(GpuSpillsWhatAnAllocatorRefusesAndGivesAllBack) {
  std::set<void*> blocks;
  const auto allocate = [](void* context, size_t bytes, int may_spill) {
    void* memory = nullptr;
    if (may_spill) return memory;
    Require(backend::Allocate(backend::Place::kDevice, bytes, &memory));
    return *static_cast<std::set<void*>*>(context)->insert(memory).first;
  };
  const auto release = [](void* context, void* memory, size_t, int) {
    static_cast<std::set<void*>*>(context)->erase(memory);
    Require(backend::Free(backend::Place::kDevice, memory));
  };
  {
    gpu::GpuStorage storage(Unsharded(10, 2), {0, TestStream(), {&blocks, allocate, release}});
    Initialize(storage, "w", {1});
    Update(storage, {Rule::kAdd}, {0}, Range(500), Floats(1000, 2));
    EXPECT(Find(storage, 0, Range(500)) == Floats(1000, 3));
    EXPECT(!blocks.empty() && StatsOf(storage).spilled_bytes >= 4000);
  }
  EXPECT(blocks.empty());
}

TEST(GpuPassesTheDoctorsTrial) {
  const std::string report = TfraCompatTryGpu(0);
  Expect(report.empty(), __FILE__, __LINE__, report);
}

TEST(GpuRefusesByNameWhatItCannotDo) {
  ShardSpec spec = Unsharded(10, 2);
  EXPECT_ERROR("there is no GPU 999", gpu::GpuStorage(spec, {999}));
  const auto storage = OnGpu(spec);
  EXPECT_ERROR("there is no column 0", Find(*storage, 0, {1}));
  Initialize(*storage, "w", {1});
  EXPECT_ERROR("at most 2^30", storage->Remove({nullptr, (1 << 30) + 1}));
  spec.policy.expire_after_steps = 2;
  EXPECT_ERROR("expire_after_steps", OnGpu(spec));
  spec.policy.admit_after = 2;
  EXPECT_ERROR("admit_after", OnGpu(spec));
  spec.policy = {};
  spec.type = ValueType::kFloat64;
  EXPECT_ERROR("not double", OnGpu(spec));
}

}  // namespace tfra_compat::testing
