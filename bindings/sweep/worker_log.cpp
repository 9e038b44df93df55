// Writes and reads the crash logs of a sweep's workers.
#include <nanobind/nanobind.h>

#include <algorithm>
#include <vector>

#include "firstfault/crash.h"
#include "os.h"

namespace nb = nanobind;

namespace firstfault::python {
namespace {

nb::bytes bytes_of(const std::string& text) { return nb::bytes(text.data(), text.size()); }

class WorkerLog {
 public:
  // A sweep goes on without native stacks where a crash log cannot be had.
  static void begin(const nb::bytes& path) try {
    crash::open_crash_log(text_of(path));
    crash::arm();
  } catch (const std::system_error&) {
    return;
  }

  // Returns the reason for a crash, and the module, function, file and line of the innermost frame outside the
  // runtimes.
  nb::object read(const nb::bytes& path, bool living) try {
    crash::CrashLog crash_log(text_of(path));
    const auto evidence = living ? crash_log.sample(std::chrono::seconds(1)) : crash_log.crash();
    if (!evidence) return nb::none();
    const NativeFrame& frame = own_frame(evidence->stack);
    return nb::make_tuple(bytes_of(evidence->reason), bytes_of(frame.address.module), bytes_of(frame.function),
                          bytes_of(frame.file), frame.line);
  } catch (const std::system_error&) {
    return nb::none();
  }

 private:
  static constexpr std::size_t kFrames = 24;
  using Known = std::pair<std::vector<CodeAddress>, NativeFrame>;

  // Reading debug information is slow, and most crashes of a sweep are alike.
  const NativeFrame& own_frame(std::vector<CodeAddress> stack) {
    stack.resize(std::min(stack.size(), kFrames));
    if (const auto found = std::ranges::find(known_, stack, &Known::first); found != known_.end()) return found->second;
    NativeFrame own;
    for (std::size_t first = 0; first < stack.size() && own.address.module.empty();) {
      std::size_t end = first;
      while (end < stack.size() && stack[end].module == stack[first].module) ++end;
      const std::vector<NativeFrame> frames = symbolize(std::span(stack).subspan(first, end - first));
      if (const NativeFrame* frame = innermost_own(frames)) own = *frame;
      first = end;
    }
    return known_.emplace_back(std::move(stack), std::move(own)).second;
  }

  std::vector<Known> known_;
};

}  // namespace

void bind_worker_log(nb::module_& module) {
  nb::class_<WorkerLog>(module, "WorkerLog")
      .def(nb::init<>())
      .def_static("begin", &WorkerLog::begin)
      .def("account", &WorkerLog::read,
           nb::sig("def account(self, path: bytes, living: bool, /) -> tuple[bytes, bytes, bytes, bytes, int] | None"));
}

}  // namespace firstfault::python
