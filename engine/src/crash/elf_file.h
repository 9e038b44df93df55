// Reads as much of a 64-bit ELF file as it takes to name a function.
#pragma once

#include <elf.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace firstfault::crash {

// Maps an ELF file. A file that is missing or damaged behaves as one with nothing in it.
class ElfFile {
 public:
  explicit ElfFile(const std::string& path);
  ~ElfFile();
  ElfFile(const ElfFile&) = delete;
  ElfFile& operator=(const ElfFile&) = delete;

  // Returns the address that symbols and debug information use for this offset in the file.
  [[nodiscard]] std::optional<std::uint64_t> address_at(std::uint64_t offset) const;
  // Returns the mangled name. It is empty if no symbol covers the address, as the nearest one would be wrong.
  [[nodiscard]] std::string function_at(std::uint64_t address) const;
  [[nodiscard]] bool has_section(std::string_view name) const;

 private:
  template <class T>
  [[nodiscard]] std::span<const T> table(std::uint64_t offset, std::uint64_t count) const;
  [[nodiscard]] std::string_view text(std::uint64_t section, std::uint64_t offset) const;

  std::span<char> bytes_;
  std::span<const Elf64_Phdr> segments_;
  std::span<const Elf64_Shdr> sections_;
  std::uint64_t section_names_ = 0;
};

}  // namespace firstfault::crash
