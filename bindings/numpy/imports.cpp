#include "numpy/imports.h"

#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <utility>

namespace firstfault::python {
namespace {

#ifdef __x86_64__
constexpr std::array<Elf64_Xword, 2> kSlotTypes{R_X86_64_JUMP_SLOT, R_X86_64_GLOB_DAT};
#else
constexpr std::array<Elf64_Xword, 2> kSlotTypes{R_AARCH64_JUMP_SLOT, R_AARCH64_GLOB_DAT};
#endif

struct Request {
  std::uintptr_t inside;
  std::string_view function;
  void* target;
  bool done = false;
};

bool in_segment(const dl_phdr_info& library, Elf64_Word type, std::uintptr_t address) {
  return std::ranges::any_of(std::span(library.dlpi_phdr, library.dlpi_phnum), [&](const Elf64_Phdr& segment) {
    return segment.p_type == type && address - library.dlpi_addr - segment.p_vaddr < segment.p_memsz;
  });
}

bool overwrite(const dl_phdr_info& library, std::uintptr_t slot, void* target) {
  const auto size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const std::uintptr_t start = slot & ~(size - 1);
  const bool sealed = in_segment(library, PT_GNU_RELRO, start + size - 1);
  auto* page = reinterpret_cast<void*>(start);
  if (sealed && mprotect(page, size, PROT_READ | PROT_WRITE) != 0) return false;
  *reinterpret_cast<void**>(slot) = target;
  if (sealed) mprotect(page, size, PROT_READ);
  return true;
}

void serve(const dl_phdr_info& library, Request& request) {
  const std::span segments(library.dlpi_phdr, library.dlpi_phnum);
  const auto dynamic = std::ranges::find(segments, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == segments.end()) return;
  std::array<std::uintptr_t, DT_NUM> tags{};
  for (auto* tag = reinterpret_cast<const Elf64_Dyn*>(library.dlpi_addr + dynamic->p_vaddr); tag->d_tag != 0; ++tag) {
    if (tag->d_tag > 0 && tag->d_tag < DT_NUM) tags[tag->d_tag] = tag->d_un.d_ptr;
  }
  // glibc has relocated these addresses, and musl has not.
  const auto address = [&](int tag) { return tags[tag] + (tags[tag] < library.dlpi_addr ? library.dlpi_addr : 0); };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(address(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(address(DT_STRTAB));
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    const auto* first = reinterpret_cast<const Elf64_Rela*>(address(table));
    for (const Elf64_Rela& each : std::span(first, tags[bytes] / sizeof(Elf64_Rela))) {
      if (std::ranges::count(kSlotTypes, ELF64_R_TYPE(each.r_info)) == 0) continue;
      if (names + symbols[ELF64_R_SYM(each.r_info)].st_name != request.function) continue;
      request.done = overwrite(library, library.dlpi_addr + each.r_offset, request.target) || request.done;
    }
  }
}

}  // namespace

bool redirect_import(const void* inside, std::string_view function, void* target) {
  Request request{reinterpret_cast<std::uintptr_t>(inside), function, target};
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* raw) {
        Request& wanted = *static_cast<Request*>(raw);
        if (!in_segment(*library, PT_LOAD, wanted.inside)) return 0;
        serve(*library, wanted);
        return 1;
      },
      &request);
  return request.done;
}

}  // namespace firstfault::python

#else

bool firstfault::python::redirect_import(const void*, std::string_view, void*) { return false; }

#endif
