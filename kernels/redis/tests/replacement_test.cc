// Tables that programs hold directly, restored while other jobs use them.

#include <atomic>
#include <utility>

#include "kernels/redis/tests/tables.h"
#include "kernels/table/explicit_shard.h"
#include "kernels/tests/float_table.h"
#include "kernels/tests/storage_suite.h"

namespace tfra_compat::testing {
namespace {

// One job's handles on a table of string keys in two shards.
class Job {
 public:
  static constexpr int kKeys = 24;

  explicit Job(const std::string& name) {
    for (int key = 0; key < kKeys; ++key) texts_.push_back(std::to_string(key));
    for (int number = 0; number < 2; ++number) {
      const ShardSpec spec{
          Geometry(1021, 2, Strategy::kMod), number, ValueType::kFloat32, 1, true, true};
      StorageRequest request = RequestFor(name, spec, "share");
      request.weights_name = name;
      std::unique_ptr<Dictionary> dictionary(TfraCompatOpenDictionary(request));
      shards.push_back(std::make_unique<ExplicitShard>(
          ExplicitSpec{name, KeyType::kString, HashOfKey, 1, PoolOf({0}).samples()},
          std::make_unique<redis::RedisTable>(request), std::move(dictionary)));
    }
  }

  // Gives every key this value.
  void Restore(float value) {
    const std::vector<std::string_view> keys(texts_.begin(), texts_.end());
    const Floats rows(kKeys, value);
    ExplicitShard::Load first(*shards[0]), second(*shards[1]);
    for (ExplicitShard::Load* load : {&first, &second}) {
      load->TryCopy(Replacement::Purpose::kRestore);
      load->Put({}, {nullptr, keys.data(), keys.size()}, {BytesOf(rows)});
    }
    ExplicitShard::Load::Publish({&second, &first});
  }

  // The value that all keys of the shard have, or -1.
  float ValueOf(int number) {
    ExplicitShard& shard = *shards[number];
    std::vector<std::string_view> keys;
    for (const std::string_view key : texts_) {
      if (shard.router().Locate({nullptr, &key, 1}, 0).shard == number) keys.push_back(key);
    }
    Floats rows(keys.size());
    bool exists[kKeys];
    shard.Find(shard.Column({}), {nullptr, keys.data(), keys.size()},
               reinterpret_cast<char*>(rows.data()), exists, nullptr);
    for (size_t i = 0; i < rows.size(); ++i) {
      if (rows[i] != rows[0] || exists[i] != (rows[0] != 0)) return -1;
    }
    return rows.at(0);
  }

  std::vector<std::unique_ptr<ExplicitShard>> shards;

 private:
  std::vector<std::string> texts_;
};

}  // namespace

TEST(RedisReadersNeverSeeAShardGoBackOrHalfRestored) {
  const std::string name = redis::RandomId();
  Job writer(name), reader(name);
  std::atomic<bool> done{false};
  OnFourThreads(3, [&](size_t thread) {
    if (thread == 0) {
      const std::string error = ErrorOf([&] {
        for (float value = 1; value <= 8; ++value) writer.Restore(value);
      });
      done = true;
      return Expect(error == "no error", __FILE__, __LINE__, error);
    }
    for (float last = 0; !done;) {
      for (const int shard : {0, 1}) {
        const float value = reader.ValueOf(shard);
        EXPECT(value >= std::exchange(last, value));
      }
    }
  });
  EXPECT(reader.ValueOf(0) == 8 && reader.ValueOf(1) == 8);
  writer.shards[0]->Clear();
  EXPECT(reader.ValueOf(0) == 0 && reader.ValueOf(1) == 8);
}

TEST(RedisJobsThatRestoreAtOnceLeaveAllShardsFromOneOfThem) {
  const std::string name = redis::RandomId();
  Job reader(name);
  OnFourThreads(4, [&](size_t job) { Job(name).Restore(1 + job); });
  EXPECT(reader.ValueOf(0) > 0 && reader.ValueOf(0) == reader.ValueOf(1));
}

}  // namespace tfra_compat::testing
