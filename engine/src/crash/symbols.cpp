#include "firstfault/symbols.h"

#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <sstream>

#include "crash/elf_file.h"
#include "crash/lines.h"
#include "crash/maps.h"

namespace firstfault {
namespace {

using Clock = std::chrono::steady_clock;

std::string_view base_name(std::string_view path) { return path.substr(path.rfind('/') + 1); }

bool starts_with_any(std::string_view text, std::initializer_list<std::string_view> prefixes) {
  return std::ranges::any_of(prefixes, [&](std::string_view prefix) { return text.starts_with(prefix); });
}

bool is_runtime_module(std::string_view path) {
  return starts_with_any(base_name(path), {"libc.so", "libc-2", "libm.so", "libm-2", "libpthread", "libdl", "librt.",
                                           "ld-linux", "ld-musl", "ld-2", "libstdc++", "libc++", "libgcc_s",
                                           "libunwind", "libasan", "libubsan", "[vdso]"});
}

// Templates and checked wrappers from the standard headers are compiled into their caller's module.
bool is_runtime_code(std::string_view mangled, std::string_view file) {
  if (starts_with_any(mangled, {"_ZSt", "_ZNS", "_ZNKS", "_ZN9__gnu_cxx", "_ZNK9__gnu_cxx", "__cxa_", "__clang_"})) {
    return true;
  }
  const auto has = [&](std::string_view part) { return file.find(part) != std::string_view::npos; };
  const std::string_view name = base_name(file);
  return has("/include/c++/") || (has("/include/") && (has("/bits/") || has("/lib/gcc/") || has("/lib/clang/") ||
                                                       name == "stdlib.h" || name == "stdio.h" || name == "ctype.h"));
}

std::string demangle(std::string name) {
  name.erase(std::min(name.find('.'), name.size()));  // the compiler's ".cold" and ".isra.0"
  char* plain = name.starts_with("_Z") ? abi::__cxa_demangle(name.c_str(), nullptr, nullptr, nullptr) : nullptr;
  if (plain != nullptr) name = plain;
  std::free(plain);
  return name;
}

using Resolved = std::map<std::uint64_t, std::vector<NativeFrame>>;  // by offset

Resolved resolve(const std::string& module, std::span<const CodeAddress> all, Clock::time_point deadline) {
  const crash::ElfFile elf(module);
  std::map<std::uint64_t, std::optional<std::uint64_t>> by_offset;
  std::set<std::uint64_t> addresses;
  for (const CodeAddress& place : all) {
    if (place.module != module) continue;
    if (const auto address = by_offset[place.offset] = elf.address_at(place.offset)) addresses.insert(*address);
  }
  const bool runtime = is_runtime_module(module);
  std::map<std::uint64_t, std::vector<crash::SourceLine>> lines;
  if (!runtime && !addresses.empty() && (elf.has_section(".debug_line") || elf.has_section(".gnu_debuglink"))) {
    lines = crash::source_lines(module, addresses, deadline);
  }
  Resolved resolved;
  for (const auto& [offset, address] : by_offset) {
    std::vector<crash::SourceLine> calls = address ? lines[*address] : std::vector<crash::SourceLine>();
    if (calls.empty() || calls.back().line == 0) calls.assign(1, {});
    if (std::string symbol = address ? elf.function_at(*address) : ""; !symbol.empty()) {
      calls.back().function = std::move(symbol);
    }
    for (const crash::SourceLine& call : calls) {
      resolved[offset].push_back({demangle(call.function), call.file, call.line, CodeAddress{module, offset},
                                  &call != &calls.back(), runtime || is_runtime_code(call.function, call.file)});
    }
  }
  return resolved;
}

}  // namespace

std::vector<CodeAddress> locate(std::span<const std::uintptr_t> addresses) {
  std::vector<CodeAddress> located;
  for (const std::uintptr_t address : addresses) located.push_back({{}, address});
  crash::for_each_mapping([&](const crash::Mapping& mapping) {
    for (std::size_t index = 0; index < addresses.size(); ++index) {
      if (mapping.holds(addresses[index]) && !mapping.path.empty()) {
        located[index] = {std::string(mapping.path), mapping.offset_of(addresses[index])};
      }
    }
  });
  return located;
}

std::vector<NativeFrame> symbolize(std::span<const CodeAddress> addresses, std::chrono::milliseconds limit) {
  const Clock::time_point deadline = Clock::now() + limit;
  std::map<std::string, Resolved> modules;
  std::vector<NativeFrame> stack;
  for (const CodeAddress& address : addresses) {
    const auto [module, is_new] = modules.try_emplace(address.module);
    if (is_new) module->second = resolve(address.module, addresses, deadline);
    const std::vector<NativeFrame>& frames = module->second[address.offset];
    stack.insert(stack.end(), frames.begin(), frames.end());
  }
  return stack;
}

const NativeFrame* innermost_own(std::span<const NativeFrame> stack) {
  const auto found = std::ranges::find(stack, false, &NativeFrame::runtime);
  return found == stack.end() ? nullptr : &*found;
}

std::string to_string(const NativeFrame& frame) {
  std::ostringstream text;
  text << (frame.function.empty() ? "?" : frame.function);
  if (frame.line > 0) {
    text << " at " << frame.file << ':' << frame.line;
  } else {
    text << " in " << base_name(frame.address.module) << "+0x" << std::hex << frame.address.offset;
  }
  return text.str();
}

}  // namespace firstfault
