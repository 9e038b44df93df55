// Delivers signals as bytes on a socket, in the supervisor and in its probe.
#pragma once

#include <sys/types.h>

#include <csignal>
#include <string>
#include <utility>
#include <vector>

#include "descriptor.h"

namespace firstfault::supervise {

// Returns two connected sockets that close on exec.
std::pair<Descriptor, Descriptor> socket_pair();

// Returns what has arrived on a socket, without waiting. Closes it if the other end has gone.
std::string receive(Descriptor& socket);

// Catches SIGCHLD and every signal that one process may send another to tell it something. They stay blocked until
// open(), so that none is lost or handled in the wrong process while children are forked.
class Inbox {
 public:
  Inbox();
  ~Inbox();
  Inbox(const Inbox&) = delete;
  Inbox& operator=(const Inbox&) = delete;

  void open() const;
  // Restores what this process inherited. Call it between fork and exec.
  void restore_for_program() const;
  [[nodiscard]] int fd() const { return reader_.get(); }
  std::string take() { return receive(reader_); }

 private:
  Descriptor reader_, writer_;
  sigset_t old_mask_{};
  std::vector<std::pair<int, struct sigaction>> old_actions_;
};

// Runs an idle process in our group. Nothing in a signal says whether it went to one process or to all, but only one
// that went to all reaches this probe too.
class SignalProbe {
 public:
  SignalProbe(const Inbox& inbox, const std::vector<std::string>& command);
  ~SignalProbe();
  SignalProbe(const SignalProbe&) = delete;
  SignalProbe& operator=(const SignalProbe&) = delete;

  [[nodiscard]] int fd() const { return socket_.get(); }
  // Returns the signals that it has reported since the last call.
  std::string take();
  // Does the same, after making sure that it has reported all that were sent to it so far.
  std::string take_all();
  void resume() const;

 private:
  pid_t pid_ = 0;
  Descriptor socket_;
};

}  // namespace firstfault::supervise
