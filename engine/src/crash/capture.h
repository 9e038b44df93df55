// Collects the evidence, inside a signal handler.
#pragma once

#include <ucontext.h>

#include <csignal>

#include "crash/layout.h"

namespace firstfault::crash {

// Does beforehand whatever would allocate or load a library.
void prepare_capture();

// False if another thread is capturing just now.
bool capture(Capture& into, const siginfo_t& info, ucontext_t& context) noexcept;

// Call first in the handler. If the signal came from reading a damaged stack, the capture goes on with its next part.
void escape_if_capturing() noexcept;

}  // namespace firstfault::crash
