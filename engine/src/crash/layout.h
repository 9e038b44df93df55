// Defines the bytes of a crash log. It lasts no longer than its run, so writer and reader are always the same build.
#pragma once

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>

#include "firstfault/crash.h"

namespace firstfault::crash {

inline constexpr std::uint64_t kMagic = 0x01'584F'4246'46;  // "FFBOX", and version 1
inline constexpr std::size_t kDeepest = 128;
inline constexpr std::size_t kSlots = 32;

// Returns the signal that asks a process for its stack. Its value is the system call that the thread is in, or -1.
inline int sample_signal() { return SIGRTMAX - 3; }

// Names the sample of one open scope.
struct Slot {
  std::atomic<pid_t> thread;  // 0 while it is free
  std::uint32_t name_bytes;
  std::uint64_t order;
  std::atomic<std::int64_t> index;
  std::array<char, 488> name;
};

// Locates an address in a mapped file.
struct Place {
  std::uint64_t offset;  // in the file, or the address itself where no file is mapped
  std::uint32_t path;    // where the file's name starts in Capture::paths; 0 is the empty name
};

// Holds what the signal handler captured.
struct Capture {
  std::atomic<std::uint32_t> finished;  // how many times it has been filled
  int signal, code;
  pid_t thread, sender;
  std::uint8_t fatal;  // not a bool, which a stray write could make neither true nor false
  std::uint64_t time_ns, address, stack_pointer, program_counter;
  Place target;
  std::uint32_t depth, script_bytes;
  std::array<Place, kDeepest> stack;
  std::array<char, 4096> paths;
  std::array<char, 1024> message;
  std::array<char, 8192> script;
};

// Holds one note from the process.
struct Note {
  std::atomic<std::uint64_t> size;
  std::array<char, kNoteBytes> bytes;
};

// Lays out the whole file.
struct Layout {
  std::uint64_t magic;
  pid_t pid;
  std::atomic<std::uint8_t> released;
  std::atomic<pid_t> thread_to_copy;
  std::atomic<std::uint64_t> progress;
  std::array<Slot, kSlots> slots;
  std::array<Note, kNotes> notes;
  Capture crash, sample;
};

// Return this process's log and thread, wait for the monitor, and make the copy that it asks of this thread. These are
// safe in a signal handler.
Layout* own_log() noexcept;
pid_t own_thread() noexcept;
void wait_for_release(Layout& crash_log) noexcept;
void copy_if_requested(Layout& crash_log) noexcept;

void ensure_signal_stack() noexcept;
// Drops the parent's log in a child that was made without fork(), which would have done this.
void forget_log() noexcept;

}  // namespace firstfault::crash
