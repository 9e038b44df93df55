#if defined(__x86_64__) && defined(__linux__)

#include "trap/libraries.h"

#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <span>
#include <string_view>

#include "firstfault/trap.h"

namespace firstfault::trap {
namespace {

const std::vector<std::string>* foreign_texts = nullptr;  // never freed: a thread may trap while the process exits
std::atomic<std::uint64_t> guarded_loads;

std::span<const Elf64_Phdr> segments(const dl_phdr_info& library) { return {library.dlpi_phdr, library.dlpi_phnum}; }

bool holds(const dl_phdr_info& library, std::uintptr_t address, Elf64_Word type = PT_LOAD) {
  return std::ranges::any_of(segments(library), [&](const Elf64_Phdr& segment) {
    return segment.p_type == type && address - (library.dlpi_addr + segment.p_vaddr) < segment.p_memsz;
  });
}

Owner owner_of(const dl_phdr_info& library) {
  const std::string_view path = *library.dlpi_name == '\0' ? "<program>" : library.dlpi_name;
  const std::string_view name = path.substr(path.rfind('/') + 1);
  for (const char* start : {"libm.so", "libm-2", "libmvec", "libc.so", "libc-2", "libstdc++", "libc++", "libgcc_s",
                            "libpthread", "libgomp", "ld-", "linux-vdso"}) {
    if (name.starts_with(start)) return Owner::runtime;
  }
  const auto matches = [&](const std::string& text) { return path.find(text) != std::string_view::npos; };
  return std::ranges::any_of(*foreign_texts, matches) ? Owner::foreign : Owner::user;
}

// Called through pointers that were read before any table was changed, as this code may be in a user's library.
struct Real {
  decltype(&pthread_sigmask) volatile thread_mask = pthread_sigmask, process_mask = sigprocmask;
  decltype(&sigaction) volatile action = sigaction;
  decltype(&::signal) volatile signal = ::signal;
} const real;

void before_masking(int how, const sigset_t* set) {
  if (set != nullptr && how != SIG_UNBLOCK && sigismember(set, SIGFPE) == 1) disarm();
}

int guarded_thread_mask(int how, const sigset_t* set, sigset_t* old) {
  before_masking(how, set);
  return real.thread_mask(how, set, old);
}

int guarded_process_mask(int how, const sigset_t* set, sigset_t* old) {
  before_masking(how, set);
  return real.process_mask(how, set, old);
}

int guarded_action(int number, const struct sigaction* action, struct sigaction* old) {
  if (number == SIGFPE && action != nullptr) disarm();
  return real.action(number, action, old);
}

sighandler_t guarded_signal(int number, sighandler_t handler) {
  if (number == SIGFPE) disarm();
  return real.signal(number, handler);
}

void* guard_for(std::string_view name) {
  if (name == "pthread_sigmask") return reinterpret_cast<void*>(guarded_thread_mask);
  if (name == "sigprocmask") return reinterpret_cast<void*>(guarded_process_mask);
  if (name == "sigaction") return reinterpret_cast<void*>(guarded_action);
  return name == "signal" ? reinterpret_cast<void*>(guarded_signal) : nullptr;
}

void redirect(const dl_phdr_info& library, std::uintptr_t slot, void* target) {
  if (*reinterpret_cast<void**>(slot) == target) return;
  const auto size = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  const std::uintptr_t page = slot & ~(size - 1);
  if (mprotect(reinterpret_cast<void*>(page), size, PROT_READ | PROT_WRITE) != 0) return;
  *reinterpret_cast<void**>(slot) = target;
  if (holds(library, page + size - 1, PT_GNU_RELRO)) mprotect(reinterpret_cast<void*>(page), size, PROT_READ);
}

void guard(const dl_phdr_info& library) {
  const auto all = segments(library);
  const auto dynamic = std::ranges::find(all, Elf64_Word{PT_DYNAMIC}, &Elf64_Phdr::p_type);
  if (dynamic == all.end()) return;
  std::array<std::uintptr_t, DT_NUM> tags{};
  for (auto* tag = reinterpret_cast<const Elf64_Dyn*>(library.dlpi_addr + dynamic->p_vaddr); tag->d_tag != 0; ++tag) {
    if (tag->d_tag > 0 && tag->d_tag < DT_NUM) tags[tag->d_tag] = tag->d_un.d_ptr;
  }
  // Some loaders add the base to these, and some do not.
  const auto at = [&](int tag) { return tags[tag] < library.dlpi_addr ? tags[tag] + library.dlpi_addr : tags[tag]; };
  const auto* symbols = reinterpret_cast<const Elf64_Sym*>(at(DT_SYMTAB));
  const auto* names = reinterpret_cast<const char*>(at(DT_STRTAB));
  for (const auto& [table, bytes] : {std::pair(DT_JMPREL, DT_PLTRELSZ), std::pair(DT_RELA, DT_RELASZ)}) {
    const std::span entries(reinterpret_cast<const Elf64_Rela*>(at(table)), tags[bytes] / sizeof(Elf64_Rela));
    for (const Elf64_Rela& entry : entries) {
      const auto type = ELF64_R_TYPE(entry.r_info);
      if (type != R_X86_64_JUMP_SLOT && type != R_X86_64_GLOB_DAT) continue;
      const Elf64_Sym& symbol = symbols[ELF64_R_SYM(entry.r_info)];
      void* target = symbol.st_shndx == SHN_UNDEF ? guard_for(names + symbol.st_name) : nullptr;
      if (target != nullptr) redirect(library, library.dlpi_addr + entry.r_offset, target);
    }
  }
}

}  // namespace

void set_foreign(std::vector<std::string> texts) { foreign_texts = new std::vector(std::move(texts)); }

Owner owner_of(std::uintptr_t address) {
  std::pair search(address, Owner::foreign);  // code in no library was generated at run time
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* raw) {
        auto& [wanted, owner] = *static_cast<decltype(search)*>(raw);
        if (!holds(*library, wanted)) return 0;
        owner = owner_of(*library);
        return 1;
      },
      &search);
  return search.second;
}

void guard_libraries() {
  std::uint64_t loads = 0;
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* raw) {
        *static_cast<std::uint64_t*>(raw) = library->dlpi_adds;
        if (library->dlpi_adds == guarded_loads) return 1;
        if (owner_of(*library) == Owner::user) guard(*library);
        return 0;
      },
      &loads);
  guarded_loads = loads;
}

}  // namespace firstfault::trap

#endif
