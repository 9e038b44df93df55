#if defined(__x86_64__) && defined(__linux__)

#include "trap/instruction.h"

#include <cpuid.h>

#include <csignal>
#include <cstring>

namespace firstfault::trap {
namespace {

struct Encoding {
  unsigned map = 0;     // 1 after 0F, 2 after 0F 38
  unsigned prefix = 0;  // 1 for 66, 2 for F3, 3 for F2
  unsigned high_register = 0;
  bool wide = false;
  const std::uint8_t* opcode = nullptr;
};

unsigned bit(unsigned byte, unsigned position) { return (byte >> position) & 1U; }

Encoding read_prefixes(const std::uint8_t* at) {
  Encoding found;
  for (;; ++at) {
    const unsigned byte = *at;
    if (byte == 0x66) {
      found.prefix = found.prefix == 0 ? 1 : found.prefix;
    } else if (byte == 0xF3 || byte == 0xF2) {
      found.prefix = byte == 0xF3 ? 2 : 3;
    } else if ((byte & 0xF0U) == 0x40) {
      found.high_register = bit(byte, 2) * 8;
    } else if ((byte & 0xE7U) != 0x26 && byte != 0x64 && byte != 0x65 && byte != 0x67) {  // segments and address size
      break;
    }
  }
  if (at[0] == 0x0F) return {1, found.prefix, found.high_register, false, at + 1};
  const unsigned eighth = (1 - bit(at[1], 7)) * 8;
  if (at[0] == 0xC5) return {1, at[1] & 3U, eighth, false, at + 2};
  if (at[0] == 0xC4) return {at[1] & 31U, at[2] & 3U, eighth, bit(at[2], 7) != 0, at + 3};
  if (at[0] == 0x62) return {at[1] & 7U, at[2] & 3U, eighth + (1 - bit(at[1], 4)) * 16, bit(at[2], 7) != 0, at + 4};
  return {};
}

std::string_view operation_of(unsigned map, unsigned opcode) {
  if (map == 2) return opcode >= 0x96 && opcode <= 0xBF && (opcode & 15U) >= 6 ? "multiply-add" : "";
  switch (opcode) {
    case 0x51: return "sqrt";
    case 0x58:
    case 0x7C:
    case 0xD0: return "add";
    case 0x59: return "multiply";
    case 0x5C:
    case 0x7D: return "subtract";
    case 0x5E: return "divide";
    default: return "";
  }
}

template <class Word>
void replace(char* bytes, std::size_t size, Word from, Word to) {
  for (char* at = bytes; at < bytes + size; at += sizeof(Word)) {
    if (std::memcmp(at, &from, sizeof(Word)) == 0) std::memcpy(at, &to, sizeof(Word));
  }
}

// Returns a part of the registers in the signal frame's XSAVE area, or null if it holds only zeros.
char* component(char* area, unsigned number) {
  constexpr std::size_t kMagicAt = 464, kPresentAt = 512;
  std::uint32_t magic = 0;
  std::memcpy(&magic, area + kMagicAt, sizeof magic);
  if (magic != FP_XSTATE_MAGIC1 || bit(static_cast<std::uint8_t>(area[kPresentAt]), number) == 0) return nullptr;
  unsigned size = 0, offset = 0, unused = 0;
  __cpuid_count(0xD, number, size, offset, unused, unused);
  return area + offset;
}

}  // namespace

std::optional<Arithmetic> decode(const std::uint8_t* code) {
  const Encoding encoding = read_prefixes(code);
  if (encoding.map != 1 && encoding.map != 2) return std::nullopt;
  const unsigned opcode = encoding.opcode[0];
  const std::string_view operation = operation_of(encoding.map, opcode);
  if (operation.empty()) return std::nullopt;
  const bool pairwise = opcode == 0x7C || opcode == 0x7D || opcode == 0xD0;
  const bool doubles = encoding.map == 2 ? encoding.wide : encoding.prefix == 1 || (encoding.prefix == 3 && !pairwise);
  return Arithmetic{operation, encoding.high_register + encoding.opcode[1] / 8U % 8U, doubles};
}

void sanitize(const Arithmetic& instruction, ucontext_t& context) {
  const auto replace_nans = [&](char* registers, std::size_t size, std::size_t number) {
    if (registers == nullptr) return;
    char* bytes = registers + number * size;
    if (instruction.doubles) {
      for (const std::uint64_t nan : {0xFFF8'0000'0000'0000UL, 0x7FF8'0000'0000'0000UL}) {
        replace<std::uint64_t>(bytes, size, nan, 0x3FF0'0000'0000'0000);
      }
    } else {
      for (const std::uint32_t nan : {0xFFC0'0000U, 0x7FC0'0000U})
        replace<std::uint32_t>(bytes, size, nan, 0x3F80'0000);
    }
  };
  auto* area = reinterpret_cast<char*>(context.uc_mcontext.fpregs);
  if (instruction.destination >= 16) return replace_nans(component(area, 7), 64, instruction.destination - 16);
  replace_nans(reinterpret_cast<char*>(context.uc_mcontext.fpregs->_xmm), 16, instruction.destination);
  replace_nans(component(area, 2), 16, instruction.destination);
  replace_nans(component(area, 6), 32, instruction.destination);
}

}  // namespace firstfault::trap

#endif
