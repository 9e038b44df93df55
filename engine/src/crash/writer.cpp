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

namespace firstfault::crash {
namespace {

constexpr int kPollMs = 10;
constexpr int kLongestHoldMs = 600'000;

std::atomic<Layout*> current_box;
pid_t current_attendant = 0;
std::array<char, PATH_MAX> current_path;
thread_local pid_t scope_thread = 0;

}  // namespace

Layout* own_box() noexcept { return current_box.load(std::memory_order_acquire); }

pid_t own_thread() noexcept { return static_cast<pid_t>(syscall(SYS_gettid)); }

// The mapping stays, because scopes that were open at the fork still point into it.
void forget_box() noexcept {
  current_box = nullptr;
  scope_thread = 0;
}

void wait_for_release(const Layout& box) noexcept {
  for (int waited = 0; current_attendant != 0 && waited < kLongestHoldMs; waited += kPollMs) {
    if (box.released != 0 || kill(current_attendant, 0) != 0 || access(current_path.data(), F_OK) != 0) return;
    poll(nullptr, 0, kPollMs);
  }
}

void open_crash_log(const std::string& path, pid_t attendant) {
  [[maybe_unused]] static const int registered = pthread_atfork(nullptr, nullptr, forget_box);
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
  auto* box = static_cast<Layout*>(mapping);
  box->magic = kMagic;
  box->pid = getpid();
  if (rename(draft.c_str(), path.c_str()) != 0) {
    const int error = errno;
    munmap(mapping, sizeof(Layout));
    throw give_up(error);
  }
  current_path[path.copy(current_path.data(), current_path.size() - 1)] = '\0';
  current_attendant = attendant;
  current_box = box;
}

RecordScope::RecordScope(std::int64_t index, std::string_view name) noexcept : box_(own_box()) {
  if (box_ == nullptr) return;
  if (scope_thread == 0) {
    scope_thread = own_thread();
    ensure_signal_stack();
  }
  for (Slot& slot : box_->slots) {
    if (pid_t free = 0; slot.thread == 0 && slot.thread.compare_exchange_strong(free, scope_thread)) {
      slot_ = &slot;
      break;
    }
  }
  move_to(index, name);
}

RecordScope::~RecordScope() {
  if (slot_ != nullptr && box_ == own_box()) slot_->thread.store(0, std::memory_order_release);
}

void RecordScope::move_to(std::int64_t index, std::string_view name) noexcept {
  if (box_ == nullptr || box_ != own_box()) return;
  const std::uint64_t order = box_->progress.fetch_add(1, std::memory_order_relaxed);
  if (slot_ == nullptr) return;
  name.remove_prefix(name.size() - std::min(name.size(), slot_->name.size()));  // the end of a path says most
  std::ranges::copy(name, slot_->name.begin());
  slot_->name_bytes = static_cast<std::uint32_t>(name.size());
  slot_->order = order;
  slot_->index.store(index, std::memory_order_release);
}

void write_note(std::size_t number, std::string_view bytes) noexcept {
  Layout* box = own_box();
  if (box == nullptr || number >= kNotes) return;
  Note& note = box->notes[number];
  note.size.store(0, std::memory_order_release);
  if (bytes.size() > kNoteBytes) return;
  std::ranges::copy(bytes, note.bytes.begin());
  note.size.store(bytes.size(), std::memory_order_release);
}

}  // namespace firstfault::crash
