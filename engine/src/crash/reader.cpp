// Reads another process's crash log, and trusts none of it.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <system_error>
#include <thread>

#include "crash/layout.h"
#include "crash/reason.h"
#include "descriptor.h"
#include "firstfault/supervise.h"

namespace firstfault::crash {
namespace {

// A process that wrote through a wild pointer may have left anything in its crash log, so every length is bounded.
template <std::size_t kSize>
std::string first_bytes(const std::array<char, kSize>& bytes, std::uint64_t count) {
  return {bytes.data(), std::min<std::size_t>(count, kSize)};
}

CodeAddress address_of(const Capture& capture, const Place& place) {
  if (place.path >= capture.paths.size()) return {{}, place.offset};
  const char* path = &capture.paths[place.path];
  return {{path, strnlen(path, capture.paths.size() - place.path)}, place.offset};
}

Evidence evidence_of(const Capture& capture) {
  Evidence evidence;
  evidence.thread = capture.thread;
  evidence.time_ns = capture.time_ns;
  for (std::size_t frame = 0; frame < std::min<std::size_t>(capture.depth, kDeepest); ++frame) {
    evidence.stack.push_back(address_of(capture, capture.stack[frame]));
  }
  evidence.script_stack = first_bytes(capture.script, capture.script_bytes);
  return evidence;
}

// After an exec it does not, and the signal would kill it.
bool handles_sample_signal(const std::string& task) {
  std::ifstream status(task + "/status");
  for (std::string word; status >> word;) {
    if (std::uint64_t caught = 0; word == "SigCgt:" && status >> std::hex >> caught) {
      return ((caught >> static_cast<unsigned>(sample_signal() - 1)) & 1U) != 0;
    }
  }
  return false;
}

int blocking_system_call(const std::string& task) {
  int number = -1;
  return std::ifstream(task + "/syscall") >> number ? number : -1;
}

bool interrupt(pid_t process, pid_t thread) {
  const std::string task = proc_folder(process, thread);
  if (!handles_sample_signal(task)) return false;
  siginfo_t info{};
  info.si_signo = sample_signal();
  info.si_code = SI_QUEUE;
  info.si_pid = getpid();
  info.si_value.sival_int = blocking_system_call(task);
  return syscall(SYS_rt_tgsigqueueinfo, process, thread, info.si_signo, &info) == 0;
}

}  // namespace

CrashLog::CrashLog(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  struct stat status{};
  if (file.get() < 0 || fstat(file.get(), &status) != 0) throw std::system_error(errno, std::generic_category(), path);
  std::uint64_t magic = 0;
  if (status.st_size != sizeof(Layout) || read(file.get(), &magic, sizeof magic) < 0 || magic != kMagic) {
    throw std::system_error(EINVAL, std::generic_category(), path);
  }
  void* mapping = mmap(nullptr, sizeof(Layout), PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (mapping == MAP_FAILED) throw std::system_error(errno, std::generic_category(), path);
  layout_ = static_cast<Layout*>(mapping);
}

CrashLog::~CrashLog() { munmap(layout_, sizeof(Layout)); }

pid_t CrashLog::pid() const { return layout_->pid; }

std::uint64_t CrashLog::progress() const { return layout_->progress; }

std::string CrashLog::note(std::size_t number) const {
  const Note& note = layout_->notes.at(number);
  return first_bytes(note.bytes, note.size);
}

std::optional<InFlight> CrashLog::in_flight(pid_t thread) const {
  const Slot* newest = nullptr;
  for (const Slot& slot : layout_->slots) {
    const bool wanted = thread == 0 ? slot.thread != 0 : slot.thread == thread;
    if (wanted && (newest == nullptr || slot.order > newest->order)) newest = &slot;
  }
  if (newest == nullptr) return std::nullopt;
  const std::int64_t index = newest->index;
  return InFlight{index == RecordScope::kNoIndex ? std::nullopt : std::optional(index),
                  first_bytes(newest->name, newest->name_bytes), newest->thread};
}

std::optional<Evidence> CrashLog::crash() const {
  const Capture& capture = layout_->crash;
  if (capture.finished == 0) return std::nullopt;
  Evidence evidence = evidence_of(capture);
  evidence.signal = capture.signal;
  evidence.fatal = capture.fatal != 0;
  if (const CodeAddress target = address_of(capture, capture.target); target.module.starts_with('/')) {
    evidence.mapped_file = target.module;
  }
  const Reason reason = reason_for(capture, pid(), evidence.mapped_file);
  evidence.reason = reason.text;
  evidence.reason_code = reason.code;
  return evidence;
}

bool CrashLog::is_held() const { return layout_->crash.finished != 0 && layout_->released == 0; }

void CrashLog::release() { layout_->released = 1; }

std::optional<Evidence> CrashLog::sample(std::chrono::milliseconds limit) {
  const std::optional<InFlight> sample = in_flight();
  const std::uint32_t before = layout_->sample.finished;
  if (!interrupt(pid(), sample ? sample->thread : pid())) return std::nullopt;
  const auto deadline = std::chrono::steady_clock::now() + limit;
  while (layout_->sample.finished == before) {
    if (std::chrono::steady_clock::now() > deadline) return std::nullopt;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  return evidence_of(layout_->sample);
}

void CrashLog::request_copy(pid_t thread) {
  layout_->thread_to_copy = thread;
  if (!is_held() || layout_->crash.thread != thread) interrupt(pid(), thread);
}

std::string describe(const CrashLog& crash_log) {
  const std::optional<Evidence> evidence = crash_log.crash();
  std::string text = "process " + std::to_string(crash_log.pid());
  text += evidence ? std::string(" crashed (") + strsignal(evidence->signal) + "): " + evidence->reason + "\n"
                   : " recorded no crash\n";
  if (const std::optional<InFlight> sample = crash_log.in_flight(evidence ? evidence->thread : 0)) {
    text += "in flight: sample";
    if (sample->index) text.append(" ").append(std::to_string(*sample->index));
    text += sample->name.empty() ? "\n" : " (" + sample->name + ")\n";
  }
  if (evidence) {
    for (const NativeFrame& frame : symbolize(evidence->stack)) text += "  " + to_string(frame) + "\n";
  }
  return text;
}

}  // namespace firstfault::crash
