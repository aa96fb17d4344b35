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

[[noreturn]] void Unmet(const char* file, int line, const char* what);

// For a check whose message has values in it.
template <typename... Parts>
void Expect(bool holds, const char* file, int line, const Parts&... parts) {
  if (holds) return;
  std::ostringstream message;
  ((message << parts << " "), ...);
  Unmet(file, line, message.str().c_str());
}

// The message of the TableError that `work` throws, or "no error".
std::string ErrorOf(const std::function<void()>& work);

void ExpectError(const char* file, int line, const std::string& text,
                 const std::function<void()>& work);

}  // namespace tfra_compat::testing

#define TEST(name)                                                                     \
  static void name();                                                                  \
  static const bool name##_registered = ::tfra_compat::testing::Register(#name, name); \
  static void name()

#define EXPECT(...) \
  ((__VA_ARGS__) ? void() : ::tfra_compat::testing::Unmet(__FILE__, __LINE__, #__VA_ARGS__))

#define EXPECT_ERROR(text, ...) \
  ::tfra_compat::testing::ExpectError(__FILE__, __LINE__, text, [&] { __VA_ARGS__; })

#endif  // KERNELS_TESTS_TESTING_H_
