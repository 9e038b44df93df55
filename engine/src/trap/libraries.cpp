#if defined(__x86_64__) && defined(__linux__)

#include "trap/libraries.h"

#include <link.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <string_view>

#include "firstfault/imports.h"
#include "firstfault/trap.h"

namespace firstfault::trap {
namespace {

const std::vector<std::string>* foreign_texts = nullptr;  // never freed: a thread may trap while the process exits
std::atomic<std::uint64_t> guarded_loads;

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

}  // namespace

void set_foreign(std::vector<std::string> texts) { foreign_texts = new std::vector(std::move(texts)); }

Owner owner_of(std::uintptr_t address) {
  std::pair search(address, Owner::foreign);  // code in no library was generated at run time
  dl_iterate_phdr(
      [](dl_phdr_info* library, std::size_t, void* raw) {
        auto& [wanted, owner] = *static_cast<decltype(search)*>(raw);
        if (!library_holds(*library, wanted)) return 0;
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
        if (owner_of(*library) == Owner::user) redirect_imports(*library, guard_for);
        return 0;
      },
      &loads);
  guarded_loads = loads;
}

}  // namespace firstfault::trap

#endif
