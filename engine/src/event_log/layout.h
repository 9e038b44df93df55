// Defines the bytes of an event log, for its writer and its reader.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "firstfault/event_log.h"

namespace firstfault::event_log {

static_assert(std::endian::native == std::endian::little);
static_assert(std::atomic<std::uint64_t>::is_always_lock_free);

inline constexpr std::array<char, 8> kMagic{'F', 'F', 'R', 'E', 'C', 'O', 'R', 'D'};
inline constexpr std::uint32_t kVersion = 1;
inline constexpr std::size_t kHeaderBytes = 4096;
inline constexpr std::size_t kSections = 12;

// The first sections hold events. Two reserved ones and the history follow; the rest of the table is empty.
enum Reserved : std::uint8_t { kInFlight = kEventSections, kCrash, kHistory };
inline constexpr std::size_t kHistoryBytes = std::size_t{2560} << 10U;

// Locates a section in the file.
struct Section {
  std::uint64_t offset;
  std::uint64_t size;
};

// Describes the file. It is written once, before the file gets its name.
struct Header {
  std::array<char, 8> magic;
  std::uint32_t version;
  std::uint32_t checksum;  // of the rest of this struct
  std::uint64_t file_size;
  std::uint64_t pid;
  std::array<Section, kSections> sections;
};

// Counts the bytes and the dropped events of one section.
struct SectionState {
  std::uint64_t used;  // raised only once an event is whole, so a death in mid-write leaves no trace
  std::uint64_t dropped;
};

inline constexpr std::size_t kCountersOffset = 512;
inline constexpr std::size_t kSectionStatesOffset = 1024;
static_assert(sizeof(Header) <= kCountersOffset);

// A histogram of the nanoseconds from one step to the next, with eight bins for each doubling.
inline constexpr std::size_t kPaceOffset = 2048;
inline constexpr std::size_t kPaceBins = 384;

constexpr std::size_t pace_bin(std::uint64_t nanoseconds) {
  const auto shift = static_cast<std::size_t>(std::bit_width(nanoseconds >> 4U));
  return std::min<std::size_t>(shift * 8 + (nanoseconds >> shift), kPaceBins - 1);
}

constexpr double pace_seconds(std::size_t bin) {
  const std::size_t shift = std::max<std::size_t>(bin / 8, 1) - 1;
  return (static_cast<double>(bin - shift * 8) + 0.5) * static_cast<double>(std::uint64_t{1} << shift) * 1e-9;
}

// Starts an event. The payload follows, padded to a multiple of 8 bytes.
struct EventHeader {
  std::uint32_t checksum;  // of the rest of this struct and the payload
  std::uint32_t length;
  std::uint64_t time_ns;
};

constexpr std::uint64_t event_bytes(std::uint64_t length) { return sizeof(EventHeader) + (length + 7) / 8 * 8; }

// Computes the CRC-32 of zlib, so that other tools can check an event log.
inline std::uint32_t crc32(std::string_view bytes, std::uint32_t crc = 0) {
  static constexpr auto kTable = [] {
    std::array<std::uint32_t, 256> table{};
    for (std::uint32_t byte = 0; byte < table.size(); ++byte) {
      std::uint32_t value = byte;
      for (int bit = 0; bit < 8; ++bit) value = (value >> 1U) ^ ((value & 1U) != 0 ? 0xEDB88320U : 0U);
      table[byte] = value;
    }
    return table;
  }();
  crc = ~crc;
  for (const char byte : bytes) crc = kTable[(crc ^ static_cast<unsigned char>(byte)) & 0xFFU] ^ (crc >> 8U);
  return ~crc;
}

template <class T>
std::string_view bytes_from(const T& value, std::size_t offset) {
  return {reinterpret_cast<const char*>(&value) + offset, sizeof(T) - offset};
}

inline std::uint32_t checksum(const Header& header) { return crc32(bytes_from(header, offsetof(Header, file_size))); }

inline std::uint32_t checksum(const EventHeader& event, std::string_view payload) {
  return crc32(payload, crc32(bytes_from(event, offsetof(EventHeader, length))));
}

}  // namespace firstfault::event_log
