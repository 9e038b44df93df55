// What each fuzzer defines, and what they share.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>
#include <string_view>
#include <vector>

#define REQUIRE(condition) ((condition) ? void() : fuzz::fail(__FILE__, __LINE__, #condition))

namespace fuzz {

// Inputs that the parser accepts, from which the others are grown.
std::vector<std::string> seeds();
// Aborts if a property does not hold. Returns whether the parser accepted the input.
bool test(std::string_view input);

[[noreturn]] inline void fail(const char* file, int line, const char* condition) {
  std::fprintf(stderr, "%s:%d: %s\n", file, line, condition);
  std::abort();
}

template <class T>
std::string bytes_of(const T& value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

inline std::string_view take_bytes(std::string_view& input, std::size_t most) {
  const std::string_view taken = input.substr(0, most);
  input.remove_prefix(taken.size());
  return taken;
}

// Zeros follow the end of the input.
template <class T>
T take(std::string_view& input) {
  T value{};
  take_bytes(input, sizeof value).copy(reinterpret_cast<char*>(&value), sizeof value);
  return value;
}

// For parsers that take a path.
class MemoryFile {
 public:
  explicit MemoryFile(std::size_t size) { REQUIRE(ftruncate(fd_, static_cast<off_t>(size)) == 0); }
  explicit MemoryFile(std::string_view bytes) { write(0, bytes); }
  ~MemoryFile() { close(fd_); }
  MemoryFile(const MemoryFile&) = delete;
  MemoryFile& operator=(const MemoryFile&) = delete;

  void write(std::size_t offset, std::string_view bytes) const {
    REQUIRE(pwrite(fd_, bytes.data(), bytes.size(), static_cast<off_t>(offset)) == std::ssize(bytes));
  }
  [[nodiscard]] std::string path() const { return std::string("/proc/self/fd/").append(std::to_string(fd_)); }

 private:
  int fd_ = memfd_create("fuzz", MFD_CLOEXEC);
};

}  // namespace fuzz
