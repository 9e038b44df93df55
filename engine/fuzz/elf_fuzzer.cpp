// The input is a library, in which a function is looked up.
#include <array>

#include "crash/elf_file.h"
#include "fuzz.h"

namespace {

constexpr std::uint64_t kOffset = 0x10, kAddress = 0x1010;

struct Library {
  Elf64_Ehdr header;
  Elf64_Phdr segment;
  std::array<Elf64_Shdr, 2> sections;
  Elf64_Sym symbol;
  std::array<char, 24> names;
};

}  // namespace

std::vector<std::string> fuzz::seeds() {
  Library file{};
  std::memcpy(file.header.e_ident, ELFMAG, SELFMAG);
  file.header.e_ident[EI_CLASS] = ELFCLASS64;
  file.header.e_phoff = offsetof(Library, segment);
  file.header.e_phnum = 1;
  file.header.e_shoff = offsetof(Library, sections);
  file.header.e_shnum = 2;
  file.segment = {PT_LOAD, 0, 0, kAddress - kOffset, 0, sizeof file, 0, 0};
  file.sections = {{{1, SHT_STRTAB, 0, 0, offsetof(Library, names), sizeof file.names, 0, 0, 0, 0},
                    {0, SHT_SYMTAB, 0, 0, offsetof(Library, symbol), sizeof file.symbol, 0, 0, 0, 0}}};
  file.symbol = {13, STT_FUNC, 0, 0, kAddress, 4};
  file.names = std::to_array("\0.debug_line\0_Z5parsePc");
  return {bytes_of(file)};
}

bool fuzz::test(std::string_view input) {
  // The library is mapped, where a sanitizer sees nothing. A name that runs past its end is then not in the input.
  const MemoryFile file(input);
  const firstfault::crash::ElfFile elf(file.path());
  const std::string function = elf.function_at(elf.address_at(kOffset).value_or(kAddress));
  REQUIRE(input.find(function) != std::string_view::npos);
  REQUIRE(!elf.has_section(".debug_line") || input.find(".debug_line") != std::string_view::npos);
  return !function.empty();
}
