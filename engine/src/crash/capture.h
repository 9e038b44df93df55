// Collects the evidence, inside a signal handler.
#pragma once

#include <ucontext.h>

#include <csignal>

#include "crash/layout.h"

namespace firstfault::crash {

// Does beforehand whatever would allocate or load a library.
void prepare_capture();

// Captures the signal and the stacks. Returns false if another thread is capturing just now.
bool capture(Capture& into, const siginfo_t& info, ucontext_t& context) noexcept;

// Resumes the capture at its next part, if the signal came from reading a damaged stack. Call it first in the handler.
void escape_if_capturing() noexcept;

}  // namespace firstfault::crash
