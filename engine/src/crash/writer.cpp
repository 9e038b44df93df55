// Creates this process's crash log, and writes the samples in flight and the notes.
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>
#include <system_error>

#include "crash/layout.h"
#include "descriptor.h"
#include "supervise/processes.h"

namespace firstfault::crash {
namespace {

constexpr int kPollMs = 10;
constexpr int kLongestHoldMs = 600'000;

std::atomic<Layout*> current_log;
pid_t current_monitor = 0;
std::array<char, PATH_MAX> current_path;
thread_local pid_t scope_thread = 0;

}  // namespace

Layout* own_log() noexcept { return current_log.load(std::memory_order_acquire); }

pid_t own_thread() noexcept { return static_cast<pid_t>(syscall(SYS_gettid)); }

// The mapping stays, because scopes that were open at the fork still point into it.
void forget_log() noexcept {
  current_log = nullptr;
  scope_thread = 0;
}

void wait_for_release(Layout& crash_log) noexcept {
  const Descriptor monitor = supervise::open_process(current_monitor);  // `kill` finds one that is dead, until reaped
  for (int waited = 0; current_monitor != 0 && waited < kLongestHoldMs; waited += kPollMs) {
    if (crash_log.released != 0 || kill(current_monitor, 0) != 0 || access(current_path.data(), F_OK) != 0) return;
    copy_if_requested(crash_log);
    if (pollfd ended{monitor.get(), POLLIN, 0}; poll(&ended, 1, kPollMs) > 0) return;
  }
}

void open_crash_log(const std::string& path, pid_t monitor) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, forget_log);
  const std::string draft = path + ".part";
  const Descriptor file(open(draft.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (file.get() < 0) throw std::system_error(errno, std::generic_category(), path);
  const auto give_up = [&](int error) {
    unlink(draft.c_str());
    return std::system_error(error, std::generic_category(), path);
  };
  // A store to a mapped page that has no disk space is a SIGBUS.
  if (const int error = posix_fallocate(file.get(), 0, sizeof(Layout))) throw give_up(error);
  void* mapping = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapping == MAP_FAILED) throw give_up(errno);
  auto* crash_log = static_cast<Layout*>(mapping);
  crash_log->magic = kMagic;
  crash_log->pid = getpid();
  if (rename(draft.c_str(), path.c_str()) != 0) {
    const int error = errno;
    munmap(mapping, sizeof(Layout));
    throw give_up(error);
  }
  current_path[path.copy(current_path.data(), current_path.size() - 1)] = '\0';
  current_monitor = monitor;
  current_log = crash_log;
}

RecordScope::RecordScope(std::int64_t index, std::string_view name) noexcept : log_(own_log()) {
  if (log_ == nullptr) return;
  if (scope_thread == 0) {
    scope_thread = own_thread();
    ensure_signal_stack();
  }
  for (Slot& slot : log_->slots) {
    if (pid_t free = 0; slot.thread == 0 && slot.thread.compare_exchange_strong(free, scope_thread)) {
      slot_ = &slot;
      break;
    }
  }
  move_to(index, name);
}

RecordScope::~RecordScope() {
  if (slot_ != nullptr && log_ == own_log()) slot_->thread.store(0, std::memory_order_release);
}

void RecordScope::move_to(std::int64_t index, std::string_view name) noexcept {
  if (log_ == nullptr || log_ != own_log()) return;
  const std::uint64_t order = log_->progress.fetch_add(1, std::memory_order_relaxed);
  if (slot_ == nullptr) return;
  name.remove_prefix(name.size() - std::min(name.size(), slot_->name.size()));  // the end of a path says most
  std::ranges::copy(name, slot_->name.begin());
  slot_->name_bytes = static_cast<std::uint32_t>(name.size());
  slot_->order = order;
  slot_->index.store(index, std::memory_order_release);
}

void write_note(std::size_t number, std::string_view bytes) noexcept {
  Layout* crash_log = own_log();
  if (crash_log == nullptr || number >= kNotes) return;
  Note& note = crash_log->notes[number];
  note.size.store(0, std::memory_order_release);
  if (bytes.size() > kNoteBytes) return;
  std::ranges::copy(bytes, note.bytes.begin());
  note.size.store(bytes.size(), std::memory_order_release);
}

}  // namespace firstfault::crash
