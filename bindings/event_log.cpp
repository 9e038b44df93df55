// Binds the event log.
#include "firstfault/event_log.h"

#include <nanobind/nanobind.h>

#include "os.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

void bind_counter(nb::class_<EventLogWriter>& record, const char* name,
                  std::atomic<std::uint64_t> Counters::* counter) {
  record.def_prop_rw(
      name, [counter](EventLogWriter& self) { return (self.counters().*counter).load(); },
      [counter](EventLogWriter& self, std::uint64_t value) { (self.counters().*counter).store(value); });
}

nb::list events_of(const EventLogContents& contents) {
  nb::list events;
  for (const auto& [lane, time_ns, payload] : contents.events) {
    events.append(nb::make_tuple(lane, time_ns, nb::bytes(payload.data(), payload.size())));
  }
  return events;
}

}  // namespace

void bind_record(nb::module_& module) {
  nb::enum_<LogSection>(module, "LogSection")
      .value("FAULT", LogSection::kFault)
      .value("FACT", LogSection::kFact)
      .value("WARNING", LogSection::kWarning)
      .value("SKIP", LogSection::kSkip);
  const nb::exception<EventLogError> record_error(module, "EventLogError");

  nb::class_<EventLogWriter> record(module, "EventLogWriter");
  record
      .def(
          "__init__",
          [](EventLogWriter* self, const nb::bytes& path, std::size_t skip_bytes, bool with_history) {
            try {
              new (self) EventLogWriter(text_of(path), skip_bytes, with_history);
            } catch (const std::system_error& error) {
              raise_os_error(error);
            }
          },
          "path"_a, "skip_bytes"_a = 0, "with_history"_a = false)
      .def("append", [](EventLogWriter& self, LogSection lane,
                        const nb::bytes& payload) { return self.append(lane, {payload.c_str(), payload.size()}); })
      .def("store_again",
           [](EventLogWriter& self, const nb::bytes& path) {
             try {
               self.store_again(text_of(path));
             } catch (const std::system_error& error) {
               raise_os_error(error);
             }
           })
      .def("detach", &EventLogWriter::detach);
  bind_counter(record, "steps", &Counters::steps);
  bind_counter(record, "calls", &Counters::calls);
  bind_counter(record, "ignored", &Counters::ignored);

  nb::class_<EventLogContents>(module, "EventLogContents")
      .def_ro("pid", &EventLogContents::pid)
      .def_ro("steps", &EventLogContents::steps)
      .def_ro("calls", &EventLogContents::calls)
      .def_ro("ignored", &EventLogContents::ignored)
      .def_ro("step_seconds", &EventLogContents::step_seconds)
      .def_prop_ro("events", &events_of)
      .def("dropped", [](const EventLogContents& self, LogSection lane) {
        return self.dropped.at(static_cast<std::size_t>(lane));
      });
  module.def("read_event_log", [](const nb::bytes& path) { return read_event_log(text_of(path)); });
  module.def("event_log_progress", [](const nb::bytes& path) {
    const auto [pid, steps, calls] = event_log_progress(text_of(path));
    return nb::make_tuple(pid, steps, calls);
  });
  module.def("section_bytes",
             [](const nb::bytes& path, LogSection lane) { return section_bytes(text_of(path), lane); });
}

}  // namespace firstfault::python
