// Turns code addresses into demangled functions, files and lines.
//
//   std::vector<NativeFrame> stack = symbolize(locate(addresses));
//   if (const NativeFrame* frame = innermost_own(stack)) std::cerr << to_string(*frame);
//
// Names come from the ELF symbol tables. Files, lines and inlined calls come from addr2line or llvm-addr2line, where
// one is installed and the module has debug information. Nothing here may be called in a signal handler.
#pragma once

#include <chrono>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace firstfault {

// Names a place in a file of code. Unlike a pointer, it means the same in every process.
struct CodeAddress {
  std::string module;  // empty if no file is mapped there
  std::uint64_t offset = 0;
  bool operator==(const CodeAddress&) const = default;
};

// Describes one frame of a native stack.
struct NativeFrame {
  std::string function;  // this and `file` are empty where they are unknown
  std::string file;
  int line = 0;
  CodeAddress address;
  bool inlined = false;  // into the next frame
  bool runtime = false;  // part of the C or C++ runtime, its headers included
};

// Locates addresses of this process. Subtract 1 from a return address first, so that it lies in the call.
std::vector<CodeAddress> locate(std::span<const std::uintptr_t> addresses);

// Returns at least one frame for each address, in order. What is not resolved within the limit has no file or line.
std::vector<NativeFrame> symbolize(std::span<const CodeAddress> addresses,
                                   std::chrono::milliseconds limit = std::chrono::seconds(10));

// Returns the first frame outside the runtimes, or null.
const NativeFrame* innermost_own(std::span<const NativeFrame> stack);

// Writes "parse(char const*) at reader.cpp:12", or as much of that as is known.
std::string to_string(const NativeFrame& frame);

}  // namespace firstfault
