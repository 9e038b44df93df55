#include "crash/reason.h"

#include <cstring>
#include <filesystem>
#include <sstream>

namespace firstfault::crash {
namespace {

constexpr std::uint64_t kNearNull = 65536;
constexpr std::uint64_t kNearStackPointer = 65536;

std::string hex(std::uint64_t value) {
  std::ostringstream text;
  text << "0x" << std::hex << value;
  return text.str();
}

Reason arithmetic(int code) {
  switch (code) {
    case FPE_INTDIV: return {"integer-division", "integer division by zero"};
    case FPE_INTOVF: return {"integer-overflow", "integer overflow"};
    case FPE_FLTDIV: return {"float-division", "floating-point division by zero, with traps enabled"};
    case FPE_FLTOVF: return {"float-overflow", "floating-point overflow, with traps enabled"};
    case FPE_FLTUND: return {"float-underflow", "floating-point underflow, with traps enabled"};
    case FPE_FLTINV: return {"float-invalid", "an invalid floating-point operation, with traps enabled"};
    default: return {"", "an arithmetic error"};
  }
}

Reason segmentation(const Capture& capture, const std::string& file) {
  const std::uint64_t address = capture.address;
  if (capture.code == SI_KERNEL) return {"wild-pointer", "use of a wild pointer, or a misaligned vector access"};
  if (address == capture.program_counter)
    return {"bad-function-pointer", "a call through a bad function pointer (" + hex(address) + ")"};
  if (address < kNearNull) return {"null-pointer", "use of a null pointer (address " + hex(address) + ")"};
  if (address + kNearStackPointer - capture.stack_pointer < 2 * kNearStackPointer)
    return {"stack-overflow", "stack overflow"};
  if (capture.code != SEGV_ACCERR) return {"unmapped", "access to unmapped memory at " + hex(address)};
  return {"protected",
          "access to read-only or protected memory at " + hex(address) + (file.empty() ? "" : ", in " + file)};
}

Reason bus(const Capture& capture, const std::string& file) {
  if (capture.code == BUS_ADRALN) return {"misaligned", "a misaligned access at " + hex(capture.address)};
  if (capture.code == BUS_MCEERR_AR || capture.code == BUS_MCEERR_AO) return {"hardware", "a hardware memory error"};
  if (file.empty()) return {"", "access to memory with nothing behind it, at " + hex(capture.address)};
  const std::string byte = "byte " + std::to_string(capture.target.offset) + " of " + file;
  std::error_code error;
  const std::uintmax_t size = std::filesystem::file_size(file, error);
  if (!error && size <= capture.target.offset) {
    return {"file-cut-short",
            "a mapped file is cut short: " + byte + " was needed, and it has " + std::to_string(size)};
  }
  if (file.starts_with("/dev/shm/"))
    return {"shared-memory-full", "shared memory is full: there was no room for " + byte};
  return {"file-cut-short",
          "a mapped file is cut short, or its disk is full or failing: " + byte + " could not be reached"};
}

// glibc writes "program: file.c:12: function: Assertion `x' failed.\n".
std::string abort_text(const Capture& capture) {
  std::string text(capture.message.data(), strnlen(capture.message.data(), capture.message.size()));
  text.erase(text.find_last_not_of(".\n") + 1);
  if (const std::size_t start = text.find(": Assertion "); start != std::string::npos) text.erase(0, start + 2);
  return text;
}

}  // namespace

Reason reason_for(const Capture& capture, pid_t process, const std::string& mapped_file) {
  if (capture.code <= 0) {
    if (capture.sender != process) return {"sent", "the signal was sent by process " + std::to_string(capture.sender)};
    if (capture.signal != SIGABRT) return {"raised", "the process raised the signal itself"};
    const std::string text = abort_text(capture);
    if (text.empty()) return {"abort", "abort() was called"};
    return {text.starts_with("Assertion") ? "assertion" : "", text};
  }
  switch (capture.signal) {
    case SIGFPE: return arithmetic(capture.code);
    case SIGSEGV: return segmentation(capture, mapped_file);
    case SIGBUS: return bus(capture, mapped_file);
    case SIGILL:
      return {"illegal-instruction",
              "an illegal instruction: a trap that the compiler placed, or code built for another processor"};
    default: return {"", "the kernel sent the signal"};
  }
}

}  // namespace firstfault::crash
