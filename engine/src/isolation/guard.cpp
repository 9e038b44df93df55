// Implements the policy for a thread of the program: it refuses whatever the program could notice.
#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <set>

#include "firstfault/isolation.h"
#include "isolation/calls.h"
#include "isolation/listener.h"

namespace firstfault::isolation {
namespace {

// A GPU driver wakes its own threads by writing this few bytes to a pipe.
constexpr std::uint64_t kWakeUpBytes = 8;

// Returns whether a path is in a cache of Python or of a GPU compiler, which can be made again.
bool is_cache(const Path& path) {
  return std::ranges::any_of(
      std::array{"/__pycache__", "/.nv/", "/.triton", "/torchinductor_", "/torch/kernels", "/miopen"},
      [&path](const char* part) { return Path(path, "/").contains(part); });
}

bool starts_thread(const Call& call) {
  std::uint64_t flags = call.number == SYS_clone ? call.arguments[0] : 0;
  if (call.number == kClone3) call.load(call.arguments[0], &flags, sizeof flags);
  return (flags & CLONE_THREAD) != 0;
}

}  // namespace

class WriteGuard::Rules : public Policy {
 public:
  explicit Rules(std::vector<std::string> writable) : writable_(std::move(writable)) {
    for_each_descriptor([this](int fd) {
      if (struct stat status{}; fstat(fd, &status) == 0) inherited_.emplace(fd, status.st_ino);
      has_gpu_ = has_gpu_ || is_gpu(target_of(link_to(fd)));
    });
  }

  Answer answer(const Call& call) override {
    if (released || pauses > 0 || depth == 0) return kProceed;
    switch (call.action) {
      case Action::open:
      case Action::create: return open_file(call);
      case Action::make_folder:
        if (access(call.path().c_str(), F_OK) == 0) return -EEXIST;
        return change(resolved(call.path(), false));
      case Action::rename:
      case Action::link:
        if (const Answer first = change(resolved(call.path(), false))) return first;
        return change(resolved(call.second_path(), false));
      case Action::remove:
      case Action::make_special: return change(resolved(call.path(), false));
      case Action::truncate:
      case Action::set_attribute: return change(resolved(call.path(), true));
      case Action::read: return read_from(call);
      case Action::map: return call.maps_file_to_write() ? write_to(call) : kProceed;
      case Action::lock:
      case Action::control: return call.takes_lock() ? write_to(call) : kProceed;
      case Action::signal: return call.after(1) == 0 ? kProceed : refuse("send a signal");
      case Action::signal_thread:  // abort() signals its own thread
        return static_cast<pid_t>(call.after(0)) == getpid() ? kProceed : refuse("send a signal");
      case Action::connect: return refuse("connect a socket");
      case Action::start_process: return starts_thread(call) ? kProceed : refuse("start a process");
      case Action::unsupported: return -ENOSYS;
      case Action::forbidden: return refuse("talk to another process");
      default: return write_to(call);
    }
  }

  std::atomic<int> pauses = 0, depth = 0;
  std::atomic<bool> released = false, has_refused = false;
  Path refusal;

 private:
  Answer refuse(std::string_view attempt, const Path& subject = Path()) {
    if (!has_refused) refusal = Path(attempt, subject);
    has_refused = true;
    return -EPERM;
  }

  Answer change(const Path& path) {
    return is_exempt(path) || is_cache(path) || path.is_under_any(writable_) ? kProceed : refuse("write to ", path);
  }

  Answer open_file(const Call& call) {
    if (call.opens_to_write()) return change(resolved(call.path(), true));
    struct stat status{};
    const bool is_pipe = stat(call.path().c_str(), &status) == 0 && S_ISFIFO(status.st_mode);
    return is_pipe ? refuse("read from ", resolved(call.path(), true)) : kProceed;
  }

  [[nodiscard]] bool is_drivers(const Call& call, const Path& target) const {
    const bool is_wake_up = target.view().starts_with("pipe:") && call.after(2) <= kWakeUpBytes;
    // The length of a message in a queue of multiprocessing is read in 4 bytes.
    const bool is_small = (call.number == SYS_write || (call.number == SYS_read && call.after(2) != 4)) && is_wake_up;
    return has_gpu_ && (is_small || target.view().starts_with("anon_inode:"));
  }

  Answer write_to(const Call& call) {
    // A native library's warning is dropped, and is no reason to give up.
    if (call.number == SYS_write && call.descriptor() == STDERR_FILENO) return static_cast<long>(call.after(2));
    const Path target = target_of(call.descriptor_link());
    return target.empty() || is_drivers(call, target) ? kProceed : change(target);
  }

  // A file that the thread opened itself has its own offset.
  Answer read_from(const Call& call) {
    struct stat status{};
    if (fstat(call.descriptor(), &status) != 0) return kProceed;
    const bool is_file = S_ISREG(status.st_mode) || S_ISDIR(status.st_mode);
    if (is_file && !inherited_.contains({call.descriptor(), status.st_ino})) return kProceed;
    const Path target = target_of(call.descriptor_link());
    const bool is_free = is_exempt(target) || is_cache(target) || target.is_under("/proc") || is_drivers(call, target);
    return is_free ? kProceed : refuse("read from ", target);
  }

  std::vector<std::string> writable_;
  std::set<std::pair<int, ino_t>> inherited_;
  bool has_gpu_ = false;
};

WriteGuard::WriteGuard(const std::vector<std::string>& writable)
    : rules_(std::make_shared<Rules>(writable)),
      active_(listen(rules_, {Action::stat, Action::statx, Action::stat_open, Action::access, Action::sync})) {}

std::string WriteGuard::refused() const { return rules_->has_refused ? std::string(rules_->refusal.view()) : ""; }

bool WriteGuard::is_paused() const { return rules_->released || rules_->pauses > 0; }
void WriteGuard::enter() { ++rules_->depth; }
void WriteGuard::leave() { --rules_->depth; }
int WriteGuard::depth() const { return rules_->depth; }
void WriteGuard::pause() { ++rules_->pauses; }
void WriteGuard::resume() { --rules_->pauses; }
void WriteGuard::release() { rules_->released = true; }

}  // namespace firstfault::isolation
