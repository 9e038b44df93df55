// Creates an event log and appends to it.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstring>
#include <new>
#include <system_error>

#include "descriptor.h"
#include "event_log/layout.h"
#include "firstfault/event_log.h"

namespace firstfault {
namespace {

using event_log::Header;

constexpr std::size_t kKiB = 1024;

Header plan(std::size_t skip_bytes, bool with_history) {
  std::array<std::uint64_t, event_log::kSections> sizes{};
  sizes[static_cast<std::size_t>(LogSection::kFault)] = 256 * kKiB;
  sizes[static_cast<std::size_t>(LogSection::kFact)] = 128 * kKiB;
  sizes[static_cast<std::size_t>(LogSection::kWarning)] = 64 * kKiB;
  sizes[static_cast<std::size_t>(LogSection::kSkip)] =
      (std::min(skip_bytes, EventLogWriter::kMostSkipBytes) + 7) / 8 * 8;
  sizes[event_log::kInFlight] = 8 * kKiB;
  sizes[event_log::kCrash] = 8 * kKiB;
  sizes[event_log::kHistory] = with_history ? event_log::kHistoryBytes : 0;

  Header header{
      event_log::kMagic, event_log::kVersion, 0, event_log::kHeaderBytes, static_cast<std::uint64_t>(getpid()), {}};
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    header.sections[index] = {header.file_size, sizes[index]};
    header.file_size += sizes[index];
  }
  header.checksum = event_log::checksum(header);
  return header;
}

[[noreturn]] void fail(const std::string& path) { throw std::system_error(errno, std::generic_category(), path); }

bool write_all(int fd, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(fd, bytes.data(), bytes.size());
    if (written < 0 && errno != EINTR) return false;
    if (written > 0) bytes = bytes.subspan(static_cast<std::size_t>(written));
  }
  return true;
}

// Writing zeros claims the space on every file system, also on those without fallocate.
bool fill(int fd, std::size_t size) {
  const std::vector<std::byte> zeros(64 * kKiB);
  for (std::size_t done = 0; done < size; done += zeros.size()) {
    if (!write_all(fd, std::span(zeros).first(std::min(size - done, zeros.size())))) return false;
  }
  return true;
}

std::uint64_t now_ns() {
  const auto since_epoch = std::chrono::system_clock::now().time_since_epoch();
  return static_cast<std::uint64_t>(std::chrono::duration_cast<std::chrono::nanoseconds>(since_epoch).count());
}

}  // namespace

EventLogWriter::EventLogWriter(const std::string& path, std::size_t skip_bytes, bool with_history) {
  const Header header = plan(skip_bytes, with_history);
  size_ = header.file_size;
  const std::string draft = path + ".part";
  const Descriptor file(open(draft.c_str(), O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (file.get() < 0) fail(path);
  try {
    // Only the holder of the draft can create `path`, so this check does not race.
    if (access(path.c_str(), F_OK) == 0) throw std::system_error(EEXIST, std::generic_category(), path);
    if (!fill(file.get(), header.sections[event_log::kHistory].offset)) fail(path);
    if (ftruncate(file.get(), static_cast<off_t>(size_)) != 0) fail(path);
    void* mapping = mmap(nullptr, size_, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
    if (mapping == MAP_FAILED) fail(path);
    base_ = static_cast<std::byte*>(mapping);
    std::memcpy(base_, &header, sizeof header);
    counters_ = new (base_ + event_log::kCountersOffset) Counters{};
    history_ = {base_ + header.sections[event_log::kHistory].offset, header.sections[event_log::kHistory].size};
    if (rename(draft.c_str(), path.c_str()) != 0) fail(path);
  } catch (...) {
    if (base_ != nullptr) munmap(base_, size_);
    unlink(draft.c_str());
    throw;
  }
}

EventLogWriter::~EventLogWriter() { munmap(base_, size_); }

std::span<std::uint32_t> EventLogWriter::pace() {
  return {reinterpret_cast<std::uint32_t*>(base_ + event_log::kPaceOffset), event_log::kPaceBins};
}

bool EventLogWriter::append(LogSection section, std::string_view payload) {
  if (detached_) return false;
  const auto index = static_cast<std::size_t>(section);
  const event_log::Section room = reinterpret_cast<const Header*>(base_)->sections.at(index);
  event_log::SectionState& state =
      reinterpret_cast<event_log::SectionState*>(base_ + event_log::kSectionStatesOffset)[index];
  const std::uint64_t needed = event_log::event_bytes(payload.size());

  const std::scoped_lock lock(mutex_);
  if (state.used + needed > room.size) {
    ++state.dropped;
    return false;
  }
  event_log::EventHeader event{0, static_cast<std::uint32_t>(payload.size()), now_ns()};
  event.checksum = event_log::checksum(event, payload);
  std::byte* place = base_ + room.offset + state.used;
  std::memcpy(place, &event, sizeof event);
  std::ranges::copy(payload, reinterpret_cast<char*>(place + sizeof event));
  std::atomic_ref(state.used).store(state.used + needed, std::memory_order_release);
  return true;
}

void EventLogWriter::store_again(const std::string& path) {
  if (detached_) return;
  const std::string draft = path + ".part";
  const std::scoped_lock lock(mutex_);
  const Descriptor file(open(draft.c_str(), O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600));
  if (file.get() < 0) fail(path);
  // At the same address, because the counters and the history are written through pointers that others hold.
  if (!write_all(file.get(), {base_, size_}) ||
      mmap(base_, size_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file.get(), 0) == MAP_FAILED ||
      rename(draft.c_str(), path.c_str()) != 0) {
    const int error = errno;
    unlink(draft.c_str());
    throw std::system_error(error, std::generic_category(), path);
  }
}

void EventLogWriter::detach() noexcept {
  detached_ = true;
  // NOLINTNEXTLINE(bugprone-unused-return-value): if this fails, the worst that follows is a miscount of steps
  static_cast<void>(mmap(base_, size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0));
}

}  // namespace firstfault
