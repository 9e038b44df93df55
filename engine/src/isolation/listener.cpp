#include "isolation/listener.h"

#include <fcntl.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <csignal>
#include <cstddef>
#include <cstring>
#include <future>
#include <system_error>
#include <thread>

#include "descriptor.h"
#include "isolation/calls.h"

namespace firstfault::isolation {
namespace {

// The kernel's interface, spelled out because wheels are built with headers that are older than it.
struct Notification {
  std::uint64_t id;
  std::uint32_t thread, flags;
  seccomp_data data;
};
struct Response {
  std::uint64_t id;
  std::int64_t value;
  std::int32_t error;
  std::uint32_t flags;
};
struct NewDescriptor {
  std::uint64_t id;
  std::uint32_t flags, source, number, open_flags;
};
constexpr unsigned long kReceive = _IOWR('!', 0, Notification), kSend = _IOWR('!', 1, Response),
                        kAddDescriptor = _IOW('!', 3, NewDescriptor);
constexpr std::uint32_t kNotify = 0x7fc00000, kContinue = 1, kSetNumber = 1;
constexpr unsigned long kKeepSpeculating = 4, kNewListener = 8;

#if defined(__x86_64__)
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_X86_64;
#elif defined(__aarch64__)
constexpr std::uint32_t kArchitecture = AUDIT_ARCH_AARCH64;
#else
constexpr std::uint32_t kArchitecture = 0;
#endif

bool is_supported() {
  utsname system{};
  if (kArchitecture == 0 || uname(&system) != 0) return false;
  const char* end = std::end(system.release);
  std::pair<int, int> version;
  std::from_chars(std::from_chars(system.release, end, version.first).ptr + 1, end, version.second);
  // Callers are inspected through /proc, which must therefore number processes as we do.
  return version >= std::pair(5, 9) && target_of(Path("/proc/self")).view() == Path(getpid()).view() &&
         Descriptor(open("/proc/self/mem", O_RDWR | O_CLOEXEC)).get() >= 0;
}

std::vector<sock_filter> filter_for(std::initializer_list<Action> ignored) {
  const sock_filter allow = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
  const sock_filter notify = BPF_STMT(BPF_RET | BPF_K, kNotify);
  std::vector<sock_filter> rules{
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, arch)),
      BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, kArchitecture, 1, 0),
      BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | ENOSYS),
      BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
  };
  for (const CallKind& kind : kCallKinds) {
    if (std::ranges::find(ignored, kind.action) != ignored.end()) continue;
    const auto number = static_cast<std::uint32_t>(kind.number);
    if (kind.action == Action::map) {  // malloc's own mappings are private, and must stay fast
      rules.insert(rules.end(), {BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 4),
                                 BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, args[3])),
                                 BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, MAP_SHARED, 0, 1), notify, allow});
    } else {
      rules.insert(rules.end(), {BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, number, 0, 1), notify});
    }
  }
  rules.push_back(allow);
  return rules;
}

void serve(int listener, Policy& policy) {
  for (pollfd waiting{listener, POLLIN, 0};;) {
    if (poll(&waiting, 1, -1) < 0) continue;
    if ((waiting.revents & POLLIN) == 0) return;
    Notification heard{};
    if (ioctl(listener, kReceive, &heard) != 0) continue;  // a signal has interrupted the caller
    const CallKind& kind = *std::ranges::find(kCallKinds, heard.data.nr, &CallKind::number);
    Call call{listener,     heard.id,       static_cast<pid_t>(heard.thread), kind.number, {}, kind.action,
              kind.subject, kind.has_folder};
    std::ranges::copy(heard.data.args, call.arguments.begin());
    const Answer answer = policy.answer(call);
    const long result = answer.value_or(0);
    Response response{heard.id, std::max(result, 0L), static_cast<std::int32_t>(std::min(result, 0L)),
                      answer ? 0 : kContinue};
    ioctl(listener, kSend, &response);
  }
}

Descriptor memory_of(pid_t thread) {
  return Descriptor(open(Path("/proc/", thread, "/mem").c_str(), O_RDWR | O_CLOEXEC));
}

}  // namespace

ssize_t Call::load(std::uint64_t address, void* data, std::size_t size) const {
  return pread(memory_of(thread).get(), data, size, static_cast<off_t>(address));
}

ssize_t Call::store(std::uint64_t address, const void* data, std::size_t size) const {
  return pwrite(memory_of(thread).get(), data, size, static_cast<off_t>(address));
}

long Call::give(int fd, bool close_on_exec, int as) const {
  NewDescriptor added{id, as < 0 ? 0 : kSetNumber, static_cast<std::uint32_t>(fd),
                      static_cast<std::uint32_t>(std::max(as, 0)), close_on_exec ? std::uint32_t{O_CLOEXEC} : 0};
  return result_of(ioctl(listener, kAddDescriptor, &added));
}

Path Call::path_at(int position) const {
  std::array<char, PATH_MAX> text;
  const ssize_t size = load(arguments[position], text.data(), text.size());
  const std::string_view given(text.data(), strnlen(text.data(), std::max<ssize_t>(size, 0)));
  if (given.empty()) return Path();
  if (!given.starts_with('/')) {
    const int folder = has_folder ? static_cast<int>(arguments[position - 1]) : AT_FDCWD;
    return Path("/proc/", thread, folder == AT_FDCWD ? Path("/cwd") : Path("/fd/", folder), "/", given);
  }
  // These names mean something else in each process.
  const Path path(given);
  for (const auto& [name, own] : std::to_array<std::pair<std::string_view, const char*>>({{"/proc/self", ""},
                                                                                          {"/dev/fd", "/fd"},
                                                                                          {"/dev/stdin", "/fd/0"},
                                                                                          {"/dev/stdout", "/fd/1"},
                                                                                          {"/dev/stderr", "/fd/2"}})) {
    if (path.is_under(name)) return Path("/proc/", thread, own, given.substr(name.size()));
  }
  return path;
}

int Call::open_flags() const {
  return action == Action::create ? O_WRONLY | O_CREAT | O_TRUNC : static_cast<int>(after(1));
}

bool Call::opens_to_write() const { return (open_flags() & (O_ACCMODE | O_CREAT | O_TRUNC)) != 0; }

bool Call::takes_lock() const {
  const auto command = static_cast<int>(after(1));
  return action == Action::lock || command == F_SETLK || command == F_SETLKW || command == F_OFD_SETLK ||
         command == F_OFD_SETLKW || command == F_SETLEASE;
}

bool Call::maps_file_to_write() const {
  return (arguments[2] & PROT_WRITE) != 0 && (arguments[3] & MAP_ANONYMOUS) == 0;
}

bool listen(const std::shared_ptr<Policy>& policy, std::initializer_list<Action> ignored) {
  if (!is_supported()) return false;
  std::vector<sock_filter> rules = filter_for(ignored);
  std::promise<int> made;
  // The policy's thread starts first, so that it is not under the filter. It takes none of the program's signals.
  sigset_t all;
  sigset_t old;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  bool started = true;
  try {
    // Reading a shared future frees nothing, so a caller that forks at once, with malloc locked, is still answered.
    std::thread([policy, coming = made.get_future().share()] {
      prctl(PR_SET_NAME, "firstfault");
      if (const Descriptor listener(coming.get()); listener.get() >= 0) serve(listener.get(), *policy);
    }).detach();
  } catch (const std::system_error&) {
    started = false;
  }
  pthread_sigmask(SIG_SETMASK, &old, nullptr);
  const sock_fprog program{static_cast<unsigned short>(rules.size()), rules.data()};
  const long listener = started && prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
                            ? syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, kNewListener | kKeepSpeculating, &program)
                            : -1;
  made.set_value(static_cast<int>(listener));
  return listener >= 0;
}

}  // namespace firstfault::isolation
