// Tables in the Redis that the variable REDIS_TESTS_URL names. That URL already has settings.

#ifndef KERNELS_REDIS_TESTS_TABLES_H_
#define KERNELS_REDIS_TESTS_TABLES_H_

#include <cstdlib>
#include <memory>
#include <stdexcept>
#include <string>

#include "kernels/redis/redis_table.h"

namespace tfra_compat::testing {

inline StorageRequest RequestFor(const std::string& name, const ShardSpec& spec,
                                 const std::string& mode = "own") {
  const char* url = std::getenv("REDIS_TESTS_URL");
  if (!url) throw std::logic_error("run this through tests/redis_storage/test_storage_suite.py");
  return {url + ("&mode=" + mode), spec, name, "weights"};
}

// Each stands for a Session of its own.
inline std::unique_ptr<Storage> OpenInRedis(const std::string& name, const ShardSpec& spec,
                                            const std::string& mode = "own") {
  return std::make_unique<redis::RedisTable>(RequestFor(name, spec, mode));
}

// While it lives, pages become full at so many bytes.
class SmallPages {
 public:
  explicit SmallPages(int bytes) { Set(bytes); }
  ~SmallPages() { Set(before_); }

 private:
  static void Set(size_t bytes) {
    setenv("TFRA_COMPAT_TEST_PAGE_BYTES", std::to_string(bytes).c_str(), 1);
  }

  const size_t before_ = redis::MostPageBytes();
};

}  // namespace tfra_compat::testing

#endif  // KERNELS_REDIS_TESTS_TABLES_H_
