// Just enough of a test framework that these tests need only a compiler.

#ifndef KERNELS_TESTS_TESTING_H_
#define KERNELS_TESTS_TESTING_H_

#include <cmath>
#include <functional>
#include <sstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "kernels/table/error.h"

namespace tfra_compat::testing {

bool Register(const char* name, void (*test)());

template <typename... Parts>
void Expect(bool holds, const char* file, int line, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  message << file << ":" << line << ": ";
  ((message << parts << " "), ...);
  throw std::logic_error(message.str());
}

// The message of the TableError that `work` throws, or "no error".
inline std::string ErrorOf(const std::function<void()>& work) {
  try {
    work();
  } catch (const TableError& error) {
    return error.what();
  }
  return "no error";
}

}  // namespace tfra_compat::testing

#define TEST(name)                                                                     \
  static void name();                                                                  \
  static const bool name##_registered = ::tfra_compat::testing::Register(#name, name); \
  static void name()

#define EXPECT(...) ::tfra_compat::testing::Expect((__VA_ARGS__), __FILE__, __LINE__, #__VA_ARGS__)

#define EXPECT_ERROR(text, ...)                                                               \
  do {                                                                                        \
    const std::string error = ::tfra_compat::testing::ErrorOf([&] { __VA_ARGS__; });          \
    ::tfra_compat::testing::Expect(error.find(text) != std::string::npos, __FILE__, __LINE__, \
                                   "expected", text, "in:", error);                           \
  } while (false)

#endif  // KERNELS_TESTS_TESTING_H_
