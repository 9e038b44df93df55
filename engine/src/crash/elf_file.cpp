#include "crash/elf_file.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <algorithm>
#include <cstring>

#include "descriptor.h"

namespace firstfault::crash {

template <class T>
std::span<const T> ElfFile::table(std::uint64_t offset, std::uint64_t count) const {
  if (offset > bytes_.size() || offset % alignof(T) != 0 || count > (bytes_.size() - offset) / sizeof(T)) return {};
  return {reinterpret_cast<const T*>(bytes_.data() + offset), count};
}

ElfFile::ElfFile(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status{};
  if (fstat(file.get(), &status) != 0 || !S_ISREG(status.st_mode)) return;
  const auto size = static_cast<std::size_t>(status.st_size);
  void* mapping = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (mapping == MAP_FAILED) return;
  bytes_ = {static_cast<char*>(mapping), size};
  for (const Elf64_Ehdr& header : table<Elf64_Ehdr>(0, 1)) {
    if (std::memcmp(header.e_ident, ELFMAG, SELFMAG) != 0 || header.e_ident[EI_CLASS] != ELFCLASS64) return;
    segments_ = table<Elf64_Phdr>(header.e_phoff, header.e_phnum);
    sections_ = table<Elf64_Shdr>(header.e_shoff, header.e_shnum);
    section_names_ = header.e_shstrndx;
  }
}

ElfFile::~ElfFile() {
  if (!bytes_.empty()) munmap(bytes_.data(), bytes_.size());
}

std::string_view ElfFile::text(std::uint64_t section, std::uint64_t offset) const {
  if (section >= sections_.size()) return {};
  const std::span<const char> strings = table<char>(sections_[section].sh_offset, sections_[section].sh_size);
  if (offset >= strings.size()) return {};
  return {&strings[offset], strnlen(&strings[offset], strings.size() - offset)};
}

std::optional<std::uint64_t> ElfFile::address_at(std::uint64_t offset) const {
  for (const Elf64_Phdr& segment : segments_) {
    if (segment.p_type == PT_LOAD && offset - segment.p_offset < segment.p_filesz) {
      return offset - segment.p_offset + segment.p_vaddr;
    }
  }
  return std::nullopt;
}

std::string ElfFile::function_at(std::uint64_t address) const {
  for (const Elf64_Shdr& section : sections_) {
    if (section.sh_type != SHT_SYMTAB && section.sh_type != SHT_DYNSYM) continue;
    for (const Elf64_Sym& symbol : table<Elf64_Sym>(section.sh_offset, section.sh_size / sizeof(Elf64_Sym))) {
      if (ELF64_ST_TYPE(symbol.st_info) == STT_FUNC && address - symbol.st_value < symbol.st_size) {
        return std::string(text(section.sh_link, symbol.st_name));
      }
    }
  }
  return {};
}

bool ElfFile::has_section(std::string_view name) const {
  return std::ranges::any_of(sections_,
                             [&](const Elf64_Shdr& section) { return text(section_names_, section.sh_name) == name; });
}

}  // namespace firstfault::crash
