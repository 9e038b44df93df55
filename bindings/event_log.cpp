// Binds the event log.
#include "firstfault/event_log.h"

#include <nanobind/nanobind.h>

#include "os.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

void bind_counter(nb::class_<EventLogWriter>& log, const char* name, std::atomic<std::uint64_t> Counters::* counter) {
  log.def_prop_rw(
      name, [counter](EventLogWriter& self) { return (self.counters().*counter).load(); },
      [counter](EventLogWriter& self, std::uint64_t value) { (self.counters().*counter).store(value); });
}

nb::list events_of(const EventLogContents& contents) {
  nb::list events;
  for (const auto& [section, time_ns, payload] : contents.events) {
    events.append(nb::make_tuple(section, time_ns, nb::bytes(payload.data(), payload.size())));
  }
  return events;
}

}  // namespace

void bind_event_log(nb::module_& module) {
  nb::enum_<LogSection>(module, "LogSection")
      .value("FAULT", LogSection::kFault)
      .value("FACT", LogSection::kFact)
      .value("WARNING", LogSection::kWarning)
      .value("SKIP", LogSection::kSkip);
  const nb::exception<EventLogError> log_error(module, "EventLogError");

  nb::class_<EventLogWriter> log(module, "EventLogWriter");
  log.def(
         "__init__",
         [](EventLogWriter* self, const nb::bytes& path, std::size_t skip_bytes, bool with_history) {
           try {
             new (self) EventLogWriter(text_of(path), skip_bytes, with_history);
           } catch (const std::system_error& error) {
             raise_os_error(error);
           }
         },
         "path"_a, "skip_bytes"_a = 0, "with_history"_a = false)
      .def("append", [](EventLogWriter& self, LogSection section,
                        const nb::bytes& payload) { return self.append(section, {payload.c_str(), payload.size()}); })
      .def("store_again",
           [](EventLogWriter& self, const nb::bytes& path) {
             try {
               self.store_again(text_of(path));
             } catch (const std::system_error& error) {
               raise_os_error(error);
             }
           })
      .def("detach", &EventLogWriter::detach);
  bind_counter(log, "steps", &Counters::steps);
  bind_counter(log, "calls", &Counters::calls);
  bind_counter(log, "ignored", &Counters::ignored);

  nb::class_<EventLogContents>(module, "EventLogContents")
      .def_ro("pid", &EventLogContents::pid)
      .def_ro("steps", &EventLogContents::steps)
      .def_ro("calls", &EventLogContents::calls)
      .def_ro("ignored", &EventLogContents::ignored)
      .def_ro("step_seconds", &EventLogContents::step_seconds)
      .def_prop_ro("events", &events_of, nb::sig("def events(self) -> list[tuple[LogSection, int, bytes]]"))
      .def("dropped", [](const EventLogContents& self, LogSection section) {
        return self.dropped.at(static_cast<std::size_t>(section));
      });
  module.def("read_event_log", [](const nb::bytes& path) { return read_event_log(text_of(path)); });
  module.def(
      "event_log_progress",
      [](const nb::bytes& path) {
        const auto [pid, steps, calls] = event_log_progress(text_of(path));
        return nb::make_tuple(pid, steps, calls);
      },
      nb::sig("def event_log_progress(path: bytes, /) -> tuple[int, int, int]"));
  module.def("section_bytes",
             [](const nb::bytes& path, LogSection section) { return section_bytes(text_of(path), section); });
}

}  // namespace firstfault::python
