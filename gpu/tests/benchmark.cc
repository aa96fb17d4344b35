// Keys a second on data that is already on the device, beside a plain gather from a dense array.
//
//   benchmark [ROWS [BATCH [WIDTH]]]

#include <chrono>
#include <cstdio>
#include <string>

#include "gpu/kernels/copy_kernels.h"
#include "gpu/tests/on_device.h"
#include "kernels/tests/float_table.h"

namespace tfra_compat::testing {
namespace {

struct Sizes {
  size_t rows = 16 << 20, batch = 1 << 20, width = 64;
};

// Spreads row numbers over all of int64. It is odd, so no two collide.
int64_t KeyOf(uint64_t row) { return row * 0xD1342543DE82EF95u; }

class Benchmark {
 public:
  explicit Benchmark(const Sizes& sizes)
      : sizes_(sizes),
        operands_(Floats(sizes.batch * sizes.width, 1)),
        out_(sizes.batch * sizes.width) {}

  void Run() {
    std::printf("%s: %zu rows of %zu floats, %zu keys a call\n", backend::kDeviceType, sizes_.rows,
                sizes_.width, sizes_.batch);
    const Batches rows = Draw([&](double at) { return at * sizes_.rows; });
    const Batches uniform = Draw([&](double at) { return KeyOf(at * sizes_.rows); });
    // Log-uniform, which is Zipf's law with exponent 1.
    const Batches skewed = Draw([&](double at) { return KeyOf(std::pow(sizes_.rows, at) - 1); });
    Batches fresh;
    for (size_t first = 0; first < sizes_.rows; first += sizes_.batch) {
      Ids keys = Range(sizes_.batch);
      for (int64_t& key : keys) key = KeyOf(first + key);
      fresh.emplace_back(keys);
    }

    GatherDense(rows);
    Open(0, 0);
    Time("insert, while growing", fresh, 1, Updater({Rule::kAssign}, {0}));
    Time("find", uniform, kRounds, Finder());
    if (out_.Read() != Floats(sizes_.batch * sizes_.width, 1)) throw std::logic_error("wrong rows");
    Time("find, skewed", skewed, kRounds, Finder());
    Time("upsert", uniform, kRounds, Updater({Rule::kAssign}, {0}));
    Time("SGD", uniform, kRounds, Updater({Rule::kAdd}, {0}));
    Time("Adagrad", uniform, kRounds, Updater({Rule::kAdagrad, {0.1}, true}, {0, 1}));
    Time("Adagrad, checked keys", uniform, kRounds,
         Updater({Rule::kAdagrad, {0.1}, true}, {0, 1}, TFRA_GPU_ON_DEVICE_CHECKED));
    Time("Adagrad, skewed", skewed, 2, Updater({Rule::kAdagrad, {0.1}, true}, {0, 1}));
    Open(sizes_.rows / 4, 0);
    Time("insert, under max_rows", fresh, 1, Updater({Rule::kAssign}, {0}));
    Open(0, 1);
    fresh.erase(fresh.begin() + 1, fresh.end());
    Updater({Rule::kAssign}, {0})(fresh[0]);
    Time("find, all spilled", fresh, kRounds, Finder());
  }

 private:
  using Batch = DeviceArray<int64_t>;
  using Batches = std::vector<Batch>;
  using Call = std::function<void(const Batch&)>;
  static constexpr int kRounds = 20;

  // Several, so that a call does not find its rows in the cache.
  Batches Draw(const std::function<int64_t(double)>& key_at) {
    Batches batches;
    while (batches.size() < 8) {
      Ids keys(sizes_.batch);
      for (int64_t& key : keys) key = key_at(std::uniform_real_distribution<>()(random_));
      batches.emplace_back(keys);
    }
    return batches;
  }

  void GatherDense(const Batches& rows) {
    const size_t bytes = sizes_.width * sizeof(float);
    const DeviceArray<char> dense(sizes_.rows * bytes);
    Time("dense gather", rows, kRounds, [&](const Batch& ids) {
      const gpu::GatherDense gather{
          {}, dense.data(), bytes, ids.data(), reinterpret_cast<char*>(out_.data())};
      Require(backend::Launch(TestStream(), sizes_.batch, gather));
    });
  }

  void Open(int64_t max_rows, size_t gpu_bytes) {
    ShardSpec spec = Unsharded(1 << 30, sizes_.width);
    spec.policy.max_rows = max_rows;
    spec.policy.evict = max_rows > 0 ? Eviction::kLru : Eviction::kNone;
    storage_ = OnGpu(spec, gpu_bytes);
    for (const char* name : {"weights", "accumulator"}) Initialize(*storage_, name, {0.1});
  }

  Call Finder() {
    return [this](const Batch& keys) {
      gpu::Check(tfra_gpu_find(storage_->table(), TestStream(), 0, keys.keys(), out_.data(),
                               TFRA_GPU_ON_DEVICE));
    };
  }

  Call Updater(const RuleSettings& settings, const std::vector<ColumnId>& columns,
               tfra_gpu_place place = TFRA_GPU_ON_DEVICE) {
    const UpdateRequest update{settings,
                               columns,
                               {},
                               reinterpret_cast<char*>(operands_.data()),
                               sizes_.width * sizeof(float),
                               sizes_.width,
                               nullptr,
                               settings.rule != Rule::kAssign};
    return [this, update, place](const Batch& keys) {
      tfra_gpu_request request = gpu::RequestOf(update);
      request.keys = keys.keys();
      request.keys.place = place;
      request.operands_place = TFRA_GPU_ON_DEVICE;
      gpu::Check(tfra_gpu_update(storage_->table(), TestStream(), &request));
    };
  }

  // By the host's clock, so that launches and waits count. What can be repeated is warmed up.
  void Time(const char* name, const Batches& batches, int rounds, const Call& call) const {
    if (rounds > 1) call(batches[0]);
    Require(backend::WaitForStream(TestStream()));
    const auto start = std::chrono::steady_clock::now();
    for (int round = 0; round < rounds; ++round)
      std::for_each(batches.begin(), batches.end(), call);
    Require(backend::WaitForStream(TestStream()));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - start;
    const double keys = 1.0 * rounds * batches.size() * sizes_.batch;
    std::printf("  %-24s %9.1f million keys a second\n", name, keys / seconds.count() / 1e6);
  }

  const Sizes sizes_;
  std::mt19937_64 random_{1};
  const DeviceArray<float> operands_, out_;
  std::unique_ptr<gpu::GpuStorage> storage_;
};

}  // namespace
}  // namespace tfra_compat::testing

int main(int count, char** arguments) {
  using namespace tfra_compat::testing;
  Sizes sizes;
  size_t* const settings[] = {&sizes.rows, &sizes.batch, &sizes.width};
  for (int i = 1; i < count; ++i) {
    char* end;
    const long long value = std::strtoll(arguments[i], &end, 10);
    if (i > 3 || *end || value < 1 || value > 1 << 30) {
      std::fprintf(stderr, "usage: %s [ROWS [BATCH [WIDTH]]], each from 1 to 2^30\n", arguments[0]);
      return 2;
    }
    *settings[i - 1] = value;
  }
  try {
    TestStream();
    Benchmark(sizes).Run();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return 1;
  }
}
