// Shorthand for tests of a Storage that holds floats.

#ifndef KERNELS_TESTS_FLOAT_TABLE_H_
#define KERNELS_TESTS_FLOAT_TABLE_H_

#include <algorithm>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "kernels/table/memory_table.h"

namespace tfra_compat::testing {

using Floats = std::vector<float>;
using Ids = std::vector<int64_t>;

inline Keys KeysOf(const Ids& ids) { return {ids.data(), ids.size()}; }
inline const char* BytesOf(const Floats& values) {
  return reinterpret_cast<const char*>(values.data());
}

inline Ids Run(int64_t first, int64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), first);
  return ids;
}

inline Ids Range(int64_t count) { return Run(0, count); }

inline Floats RandomFloats(std::mt19937_64& random, size_t count) {
  Floats values(count);
  for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random);
  return values;
}

inline Pool PoolOf(const Floats& samples) {
  return Pool(ValueType::kFloat32, std::string(BytesOf(samples), samples.size() * sizeof(float)));
}

inline ShardSpec Unsharded(int64_t rows, size_t width, bool wide = false) {
  return {Geometry(rows, 1, Strategy::kDiv), 0, ValueType::kFloat32, width, wide, true};
}

inline void OnFourThreads(size_t tasks, const std::function<void(size_t)>& task) {
  std::vector<std::thread> threads;
  for (size_t first = 0; first < 4; ++first) {
    threads.emplace_back([&, first] {
      for (size_t i = first; i < tasks; i += 4) task(i);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

inline ColumnId Initialize(Storage& table, const std::string& name, const Floats& pool) {
  const ColumnId id = table.Attach(name);
  table.BeginLoad({{{id, PoolOf(pool)}}})->Commit();
  return id;
}

inline void Assign(Storage& table, ColumnId id, const Floats& rows, Level level = Level::kBase) {
  const bool initial = level == Level::kInitial;
  const auto loader = table.BeginLoad({{{id, std::nullopt, true, initial}}, !initial});
  loader->Put({id}, {level, KeysOf(Range(table.spec().rows())), {BytesOf(rows)}});
  loader->Commit();
}

inline Floats Find(const Storage& table, ColumnId id, const Ids& ids) {
  Floats rows(ids.size() * table.spec().width);
  table.Find(id, KeysOf(ids), reinterpret_cast<char*>(rows.data()), OnFourThreads);
  return rows;
}

inline void Update(Storage& table, RuleSettings settings, std::vector<ColumnId> columns,
                   const Ids& ids, const Floats& operands, bool sum_duplicates = false) {
  const ShardSpec& spec = table.spec();
  table.Update({settings, std::move(columns), KeysOf(ids), BytesOf(operands), spec.row_bytes(),
                spec.width, nullptr, sum_duplicates},
               OnFourThreads);
}

inline bool Near(const Floats& a, const Floats& b, float tolerance) {
  const auto near = [&](float x, float y) {
    return std::fabs(x - y) <= tolerance * (1 + std::fabs(y));
  };
  return std::equal(a.begin(), a.end(), b.begin(), b.end(), near);
}

}  // namespace tfra_compat::testing

#endif  // KERNELS_TESTS_FLOAT_TABLE_H_
