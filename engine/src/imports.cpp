#include "firstfault/imports.h"

#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

namespace firstfault {
namespace {

#ifdef __x86_64__
constexpr std::array<Elf64_Xword, 2> kSlotTypes{R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT};
#else
constexpr std::array<Elf64_Xword, 2> kSlotTypes{R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT};
#endif

bool in_segment(const dl_phdr_info& library, Elf64_Word type, std::uintptr_t address) {
  return std::ranges::any_of(std::span(library.dlpi_phdr, library.dlpi_phnum), [&](const Elf64_Phdr& segment) {
    return segment.p_type == type && address - library.dlpi_addr - segment.p_vaddr < segment.p_memsz;
  });
}

bool overwrite(const dl_phdr_info& library, std::uintptr_t slot, void* target) {
  if (*reinterpret_cast<void**>(slot) == target) return true;
  const auto size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const std::uintptr_t start = slot & ~(size - 1);
  const bool sealed = in_segment(library, PT_GNU_RELRO, start + size - 1);
  auto* page = reinterpret_cast<void*>(start);
  if (sealed && mprotect(page, size, PROT_READ | PROT_WRITE) != 0) return false;
  *reinterpret_cast<void**>(slot) = target;
  if (sealed) mprotect(page, size, PROT_READ);
  return true;
}

}  // namespace

bool library_holds(const dl_phdr_info& library, std::uintptr_t address) {
  return in_segment(library, PT_LOAD, address);
}

bool redirect_imports(const dl_phdr_info& library, const Replacements& replacements) {
  const std::span segments(library.dlpi_phdr, library.dlpi_phnum);
  const auto dynamic = std::ranges::find(segments, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments.end()) return false;
  std::array<std::uintptr_t, DT_NUM> tags{};
  for (auto* tag = reinterpret_cast<const Elf64_Dyn*>(library.dlpi_addr + dynamic->p_vaddr); tag->d_tag != 0; ++tag) {
    if (tag->d_tag > 0 && tag->d_tag < DT_NUM) tags[tag->d_tag] = tag->d_un.d_ptr;
  }
  // glibc has relocated these addresses, and musl has not.
  const auto address = [&](int tag) { return tags[tag] + (tags[tag] < library.dlpi_addr ? library.dlpi_addr : 0); };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  bool done = false;
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    const auto* first = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (const Elf64_Rela& relocation : std::span(first, tags[bytes] / sizeof(Elf64_Rela))) {
      if (std::ranges::count(kSlotTypes, ELF64_R_TYPE(relocation.r_info)) == 0) continue;
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
      void* target = symbol.st_shndx == SHN_UNDEF ? replacements(names + symbol.st_name) : nullptr;
      if (target != nullptr) done = overwrite(library, library.dlpi_addr + relocation.r_offset, target) || done;
    }
  }
  return done;
}

bool redirect_import(const void* inside, std::string_view function, void* target) {
  struct Request {
    std::uintptr_t inside;
    Replacements replacements;
    bool done = false;
  } request{reinterpret_cast<std::uintptr_t>(inside),
            [=](std::string_view name) { return name == function ? target : nullptr; }};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* raw) {
        Request& wanted = *static_cast<Request*>(raw);
        if (!library_holds(*library, wanted.inside)) return 0;
        wanted.done = redirect_imports(*library, wanted.replacements);
        return 1;
      },
      &request);
  return request.done;
}

}  // namespace firstfault

#else

bool firstfault::redirect_import(const void*, std::string_view, void*) { return false; }

#endif
