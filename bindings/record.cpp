#include "firstfault/record.h"

#include <nanobind/nanobind.h>

#include "os.h"

namespace nb = nanobind;
using namespace nb::literals;

namespace firstfault::python {
namespace {

void bind_counter(nb::class_<RecordWriter>& record, const char* name, std::atomic<std::uint64_t> Counters::* counter) {
  record.def_prop_rw(
      name, [counter](RecordWriter& self) { return (self.counters().*counter).load(); },
      [counter](RecordWriter& self, std::uint64_t value) { (self.counters().*counter).store(value); });
}

nb::list events_of(const RecordContents& contents) {
  nb::list events;
  for (const auto& [lane, time_ns, payload] : contents.events) {
    events.append(nb::make_tuple(lane, time_ns, nb::bytes(payload.data(), payload.size())));
  }
  return events;
}

}  // namespace

void bind_record(nb::module_& module) {
  nb::enum_<Lane>(module, "Lane")
      .value("FAULT", Lane::kFault)
      .value("FACT", Lane::kFact)
      .value("WARNING", Lane::kWarning)
      .value("SKIP", Lane::kSkip);
  const nb::exception<RecordError> record_error(module, "RecordError");

  nb::class_<RecordWriter> record(module, "Record");
  record
      .def(
          "__init__",
          [](RecordWriter* self, const nb::bytes& path, std::size_t skip_bytes, bool with_history) {
            try {
              new (self) RecordWriter(text_of(path), skip_bytes, with_history);
            } catch (const std::system_error& error) {
              raise_os_error(error);
            }
          },
          "path"_a, "skip_bytes"_a = 0, "with_history"_a = false)
      .def("append", [](RecordWriter& self, Lane lane,
                        const nb::bytes& payload) { return self.append(lane, {payload.c_str(), payload.size()}); })
      .def("store_again",
           [](RecordWriter& self, const nb::bytes& path) {
             try {
               self.store_again(text_of(path));
             } catch (const std::system_error& error) {
               raise_os_error(error);
             }
           })
      .def("detach", &RecordWriter::detach);
  bind_counter(record, "steps", &Counters::steps);
  bind_counter(record, "calls", &Counters::calls);
  bind_counter(record, "ignored", &Counters::ignored);

  nb::class_<RecordContents>(module, "RecordContents")
      .def_ro("pid", &RecordContents::pid)
      .def_ro("steps", &RecordContents::steps)
      .def_ro("calls", &RecordContents::calls)
      .def_ro("ignored", &RecordContents::ignored)
      .def_ro("step_seconds", &RecordContents::step_seconds)
      .def_prop_ro("events", &events_of)
      .def("dropped",
           [](const RecordContents& self, Lane lane) { return self.dropped.at(static_cast<std::size_t>(lane)); });
  module.def("read_record", [](const nb::bytes& path) { return read_record(text_of(path)); });
  module.def("record_progress", [](const nb::bytes& path) {
    const auto [pid, steps, calls] = record_progress(text_of(path));
    return nb::make_tuple(pid, steps, calls);
  });
  module.def("lane_bytes", [](const nb::bytes& path, Lane lane) { return lane_bytes(text_of(path), lane); });
}

}  // namespace firstfault::python
