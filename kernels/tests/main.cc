#include <iostream>

#include "kernels/tests/testing.h"

namespace tfra_compat::testing {

static std::vector<std::pair<const char*, void (*)()>>& Tests() {
  static std::vector<std::pair<const char*, void (*)()>> tests;
  return tests;
}

bool Register(const char* name, void (*test)()) {
  Tests().emplace_back(name, test);
  return true;
}

}  // namespace tfra_compat::testing

int main() {
  int passed = 0, failed = 0;
  for (const auto& [name, test] : tfra_compat::testing::Tests()) {
    try {
      test();
      ++passed;
    } catch (const std::exception& error) {
      std::cout << "FAILED " << name << ": " << error.what() << std::endl;
      ++failed;
    }
  }
  std::cout << "kernels: " << passed << " passed, " << failed << " failed" << std::endl;
  return failed > 0 || passed == 0;
}
