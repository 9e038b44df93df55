#include "firstfault/opens.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstring>

namespace firstfault::crash {

#if defined(__x86_64__) || defined(__aarch64__)

namespace {

// In the unused sixth argument, it lets the handler's own call through the filter.
constexpr std::uint32_t kPass = 0x66667061;

#ifdef __x86_64__
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;
auto& result_of(mcontext_t& machine) { return machine.gregs[REG_RAX]; }
auto arguments_of(const mcontext_t& machine) {
  return std::array{machine.gregs[REG_RDI], machine.gregs[REG_RSI], machine.gregs[REG_RDX], machine.gregs[REG_R10]};
}
#else
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
auto& result_of(mcontext_t& machine) { return machine.regs[0]; }
auto arguments_of(const mcontext_t& machine) {
  return std::array{machine.regs[0], machine.regs[1], machine.regs[2], machine.regs[3]};
}
#endif

struct Tracing {
  int log;
  std::string original, substitute;
};

const Tracing* tracing = nullptr;

void on_open(int /*signal*/, siginfo_t* /*info*/, void* context) {
  const int error = errno;
  mcontext_t& machine = static_cast<ucontext_t*>(context)->uc_mcontext;
  const auto [folder, name, flags, mode] = arguments_of(machine);
  const char* path = reinterpret_cast<const char*>(name);
  const bool reads = path != nullptr && (static_cast<unsigned>(flags) & unsigned{O_ACCMODE}) != O_WRONLY;
  const bool swapped = reads && !tracing->original.empty() && tracing->original == path;
  const long opened =
      syscall(SYS_openat, folder, swapped ? tracing->substitute.c_str() : path, flags, mode, 0L, long{kPass});
  result_of(machine) = opened < 0 ? -errno : opened;
  if (opened >= 0 && reads) {
    [[maybe_unused]] const ssize_t written = write(tracing->log, path, std::strlen(path) + 1);
  }
  errno = error;
}

}  // namespace

bool trace_opens(int log, const std::string& original, const std::string& substitute) {
  tracing = new Tracing{log, original, substitute};
  struct sigaction action{};
  action.sa_sigaction = on_open;
  action.sa_flags = SA_SIGINFO;
  sigfillset(&action.sa_mask);  // another handler that opened a file in here would be killed for it
  auto rules = std::to_array<sock_filter>({
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 0, 5),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_openat, 0, 3),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[5])),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kPass, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_TRAP),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
  });
  const sock_fprog filter{static_cast<unsigned short>(rules.size()), rules.data()};
  return sigaction(SIGSYS, &action, nullptr) == 0 && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
         prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0;
}

#else

bool trace_opens(int /*log*/, const std::string& /*original*/, const std::string& /*substitute*/) { return false; }

#endif

}  // namespace firstfault::crash
