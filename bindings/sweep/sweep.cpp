// Binds the sweep's supervisor.
#include "firstfault/sweep.h"

#include <nanobind/nanobind.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>
#include <unistd.h>

#include <cstdlib>

#include "os.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {

void bind_values(nb::module_& module);
void bind_worker_log(nb::module_& module);

namespace {

using Pairs = std::vector<std::pair<std::uint64_t, std::uint64_t>>;

// Wraps an object with the methods of SweepTask, whose texts are bytes.
class PythonTask final : public SweepTask {
 public:
  explicit PythonTask(nb::object task) : task_(std::move(task)), load_(task_.attr("load")) {}

  std::optional<std::string> load(std::uint64_t index) override {
    const nb::object complaint = load_(index);
    return complaint.is_none() ? std::nullopt : std::optional(text_of(nb::cast<nb::bytes>(complaint)));
  }
  void start(std::uint64_t /*serial*/) override { std::srand(nb::cast<unsigned>(task_.attr("start")())); }
  void finish() override { task_.attr("finish")(); }
  pid_t fork() override {
    PyOS_BeforeFork();
    const pid_t pid = ::fork();
    const int error = errno;
    pid == 0 ? PyOS_AfterFork_Child() : PyOS_AfterFork_Parent();
    errno = error;
    return pid;
  }
  void interrupt(pid_t worker) override { task_.attr("interrupt")(worker); }
  std::string examine(pid_t worker, bool died) override {
    return text_of(nb::cast<nb::bytes>(task_.attr("examine")(worker, died)));
  }

 private:
  nb::object task_, load_;
};

struct PythonSweep {
  PythonTask task;
  std::unique_ptr<Sweep> sweep;

  PythonSweep(nb::object given, const Pairs& samples, unsigned workers, unsigned retries, std::int64_t timeout_ms,
              std::uint64_t memory_limit)
      : task(std::move(given)) {
    std::vector<IndexRange> ranges;
    for (const auto& [begin, end] : samples) ranges.push_back({begin, end});
    const SweepOptions options{workers, retries, std::chrono::milliseconds(timeout_ms), memory_limit};
    sweep = std::make_unique<Sweep>(task, std::move(ranges), options);
  }

  [[nodiscard]] Sweep& open() const {
    if (!sweep) throw nb::value_error("the sweep is closed");
    return *sweep;
  }
};

nb::list advance(const PythonSweep& self) {
  nb::list failed;
  for (const FailedSample& sample : self.open().advance()) {
    nb::list failures;
    for (const FailedTry& failure : sample.failures) {
      failures.append(
          nb::make_tuple(failure.ending, failure.code, nb::bytes(failure.text.data(), failure.text.size())));
    }
    failed.append(nb::make_tuple(sample.index, sample.tries, failures));
  }
  return failed;
}

Pairs settled(const PythonSweep& self) {
  Pairs pairs;
  for (const IndexRange& range : self.open().settled()) pairs.emplace_back(range.begin, range.end);
  return pairs;
}

}  // namespace

void bind_sweep(nb::module_& module) {
  nb::enum_<FailedTry::Ending>(module, "SweepEnding")
      .value("complained", FailedTry::Ending::complained)
      .value("signalled", FailedTry::Ending::signalled)
      .value("exited", FailedTry::Ending::exited)
      .value("timed_out", FailedTry::Ending::timed_out)
      .value("out_of_memory", FailedTry::Ending::out_of_memory);
  nb::class_<PythonSweep>(module, "Sweep")
      .def(nb::init<nb::object, const Pairs&, unsigned, unsigned, std::int64_t, std::uint64_t>(), "task"_a, "records"_a,
           "workers"_a, "retries"_a, "timeout_ms"_a, "memory_limit"_a)
      .def("advance", advance,
           nb::sig("def advance(self) -> list[tuple[int, int, list[tuple[SweepEnding, int, bytes]]]]"))
      .def("wait",
           [](const PythonSweep& self) {
             const Sweep& sweep = self.open();
             const nb::gil_scoped_release unlocked;
             sweep.wait();
           })
      .def("finished", [](const PythonSweep& self) { return self.open().finished(); })
      .def("settled", settled)
      .def("close", [](PythonSweep& self) { self.sweep.reset(); });
  bind_values(module);
  bind_worker_log(module);
}

}  // namespace firstfault::python
