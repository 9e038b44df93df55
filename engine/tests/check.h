// The few lines of test harness that the engine needs, so that it builds and cross-builds with a compiler alone.
#pragma once

#include <sstream>
#include <string>

namespace check {

bool add(const char* name, void (*body)()) noexcept;
void fail(const char* file, int line, const std::string& message);

template <class A, class B>
void equal(const A& got, const B& wanted, const char* text, const char* file, int line) {
  if (got == wanted) return;
  std::ostringstream message;
  message.precision(17);
  message << text;
  if constexpr (requires { message << got << wanted; }) message << ": got " << got << ", wanted " << wanted;
  fail(file, line, message.str());
}

}  // namespace check

#define TEST(name)                                          \
  static void name();                                       \
  static const bool name##_added = check::add(#name, name); \
  static void name()

#define CHECK(condition) ((condition) ? void() : check::fail(__FILE__, __LINE__, #condition))
#define CHECK_EQ(got, wanted) check::equal((got), (wanted), #got, __FILE__, __LINE__)
