// The input is an event log. It is read as it is, and again with its checksums repaired, so that they hide nothing.
#include "event_log/layout.h"
#include "firstfault/event_log.h"
#include "fuzz.h"

using namespace firstfault;
using event_log::EventHeader;
using event_log::Header;

namespace {

template <class T>
T stored_at(std::string_view bytes, std::size_t offset) {
  bytes.remove_prefix(offset);
  return fuzz::take<T>(bytes);
}

std::string sealed(std::string bytes) {
  if (bytes.size() < sizeof(Header)) return bytes;
  auto header = stored_at<Header>(bytes, 0);
  for (std::size_t section = 0; section < kEventSections; ++section) {
    const auto [start, size] = header.sections[section];
    for (std::uint64_t at = start; at - start < size && at <= bytes.size() - sizeof(EventHeader);) {
      auto event = stored_at<EventHeader>(bytes, at);
      event.checksum = event_log::checksum(event, std::string_view(bytes).substr(at + sizeof event, event.length));
      bytes.replace(at, sizeof event, fuzz::bytes_of(event));
      at += event_log::event_bytes(event.length);
    }
  }
  header.checksum = event_log::checksum(header);
  return bytes.replace(0, sizeof header, fuzz::bytes_of(header));
}

bool read(std::string_view bytes) {
  const fuzz::MemoryFile file(bytes);
  EventLogContents contents;
  try {
    contents = read_event_log(file.path());
  } catch (const EventLogError& error) {
    REQUIRE(error.damage() != Damage::kUnreadable);  // that would blame the disk for what is in the file
    return false;
  }
  std::array<std::uint64_t, kEventSections> used{};
  for (const LogEvent& event : contents.events) {
    used.at(static_cast<std::size_t>(event.section)) += event_log::event_bytes(event.payload.size());
  }
  for (std::size_t section = 0; section < kEventSections; ++section) {
    REQUIRE(used[section] == section_bytes(file.path(), static_cast<LogSection>(section)) &&
            used[section] <= bytes.size());
  }
  REQUIRE(event_log_progress(file.path()) == (std::array{contents.pid, contents.steps, contents.calls}));
  REQUIRE(contents.step_seconds >= 0);
  try {
    history_bytes(file.path(), 0, 16);
  } catch (const EventLogError& error) {
    REQUIRE(error.damage() != Damage::kUnreadable);
  }
  return true;
}

}  // namespace

std::vector<std::string> fuzz::seeds() {
  const std::string payload = R"({"type":"fault"})";
  const std::string event = bytes_of(EventHeader{0, static_cast<std::uint32_t>(payload.size()), 1}) + payload;
  std::string bytes(event_log::kHeaderBytes, '\0');
  Header header{event_log::kMagic, event_log::kVersion, 0, 0, 7, {}};
  for (std::size_t section = 0; section < kEventSections; ++section) {
    header.sections[section] = {bytes.size(), 2 * event.size()};
    const event_log::SectionState state{2 * event.size(), section};
    bytes.replace(event_log::kSectionStatesOffset + section * sizeof state, sizeof state, bytes_of(state));
    bytes.append(event).append(event);
  }
  header.file_size = bytes.size();
  const std::string plain = sealed(bytes.replace(0, sizeof header, bytes_of(header)));
  header.sections[event_log::kHistory] = {event_log::kHeaderBytes, event_log::kHistoryBytes};
  return {plain, sealed(bytes.replace(0, sizeof header, bytes_of(header)))};
}

bool fuzz::test(std::string_view input) {
  read(input);
  return read(sealed(std::string(input)));
}
