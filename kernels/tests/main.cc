// Runs the tests whose names contain one of the arguments, or all of them.

#include <algorithm>
#include <iostream>

#include "kernels/tests/storage_suite.h"

namespace tfra_compat::testing {
namespace {

using Test = std::function<void()>;
using StorageTest = void (*)(const StorageFactory&);

template <typename Item>
std::vector<std::pair<std::string, Item>>& Registered() {
  static std::vector<std::pair<std::string, Item>> items;
  return items;
}

template <typename Item>
bool Add(const char* name, Item item) {
  Registered<Item>().emplace_back(name, std::move(item));
  return true;
}

std::vector<std::pair<std::string, Test>> AllTests() {
  auto tests = Registered<Test>();
  for (const auto& storage : Registered<StorageFactory>()) {
    for (const auto& test : Registered<StorageTest>()) {
      tests.emplace_back(storage.first + "/" + test.first, [&] { test.second(storage.second); });
    }
  }
  return tests;
}

}  // namespace

bool Register(const char* name, void (*test)()) { return Add<Test>(name, test); }
bool RegisterStorage(const char* name, StorageFactory make) { return Add(name, std::move(make)); }
bool RegisterStorageTest(const char* name, StorageTest test) { return Add(name, test); }

void Unmet(const char* file, int line, const char* what) {
  throw std::logic_error(std::string(file) + ":" + std::to_string(line) + ": " + what);
}

std::string ErrorOf(const std::function<void()>& work) {
  try {
    work();
  } catch (const TableError& error) {
    return error.what();
  }
  return "no error";
}

void ExpectError(const char* file, int line, const std::string& text,
                 const std::function<void()>& work) {
  const std::string error = ErrorOf(work);
  Expect(error.find(text) != std::string::npos, file, line, "expected", text, "in:", error);
}

}  // namespace tfra_compat::testing

int main(int argc, char** argv) {
  int passed = 0, failed = 0;
  for (const auto& test : tfra_compat::testing::AllTests()) {
    const auto selects = [&](const char* part) { return test.first.find(part) != test.first.npos; };
    if (argc > 1 && std::none_of(argv + 1, argv + argc, selects)) continue;
    try {
      test.second();
      ++passed;
    } catch (const std::exception& error) {
      std::cout << "FAILED " << test.first << ": " << error.what() << std::endl;
      ++failed;
    }
  }
  std::cout << "kernels: " << passed << " passed, " << failed << " failed" << std::endl;
  return failed > 0 || passed == 0;
}
