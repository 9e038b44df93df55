#include "supervise/signals.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <system_error>

#include "supervise/processes.h"

#ifdef __linux__
#include <sys/prctl.h>
#endif

namespace firstfault::supervise {
namespace {

constexpr char kRollCall = 0;

std::atomic<int> destination{-1};

void send_byte(int socket, char byte) { send(socket, &byte, 1, MSG_DONTWAIT | MSG_NOSIGNAL); }

void post(int signal) {
  const int saved = errno;
  send_byte(destination, static_cast<char>(signal));
  errno = saved;
}

std::vector<int> caught_signals() {
  std::vector<int> signals{SIGCHLD, SIGHUP,  SIGINT,  SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2,  SIGALRM,
                           SIGABRT, SIGCONT, SIGTSTP, SIGURG,  SIGXCPU, SIGPROF, SIGWINCH, SIGVTALRM};
#ifdef __linux__
  signals.insert(signals.end(), {SIGIO, SIGPWR});
  for (int signal = SIGRTMIN; signal <= SIGRTMAX; ++signal) signals.push_back(signal);
#endif
  return signals;
}

// `pkill` and `killall` choose by name. The probe must be chosen exactly when the program is, so it takes the
// program's name in place of ours.
void take_name(const std::vector<std::string>& command) {
  std::string title;
  for (const std::string& word : command) title += word + ' ';
  title += "(witness)";
  if (const std::span<char> room = own_command_line(); !room.empty()) {
    std::ranges::fill(room, '\0');
    title.copy(room.data(), room.size() - 1);
  }
#ifdef __linux__
  prctl(PR_SET_NAME, std::filesystem::path(command.front()).filename().c_str());
#endif
}

void close_all_but(int kept) {
  std::vector<int> all;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator("/dev/fd", error)) {
    all.push_back(static_cast<int>(std::strtol(entry.path().filename().c_str(), nullptr, 10)));
  }
  for (const int fd : all) {
    if (fd != kept) close(fd);
  }
}

[[noreturn]] void run_probe(int socket, const Inbox& inbox, const std::vector<std::string>& command) noexcept {
  close_all_but(socket);
  take_name(command);
  destination = socket;
  inbox.open();
  // Pending handlers run before read returns, so an answer to the roll call follows every earlier signal.
  for (char byte = 0;;) {
    const ssize_t got = read(socket, &byte, 1);
    if (got > 0) send_byte(socket, kRollCall);
    if (got == 0 || (got < 0 && errno != EINTR)) _exit(0);
  }
}

}  // namespace

std::pair<Descriptor, Descriptor> socket_pair() {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) {
    throw std::system_error(errno, std::generic_category(), "socketpair");
  }
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

std::string receive(Descriptor& socket) {
  std::string all;
  for (std::array<char, 256> bytes{};;) {
    const ssize_t got = recv(socket.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
    if (got == 0) socket.reset();
    if (got <= 0) return all;
    all.append(bytes.data(), static_cast<std::size_t>(got));
  }
}

Inbox::Inbox() {
  std::tie(reader_, writer_) = socket_pair();
  destination = writer_.get();
  sigset_t all;
  sigfillset(&all);
  pthread_sigmask(SIG_SETMASK, &all, &old_mask_);
  struct sigaction action{};
  action.sa_handler = post;
  action.sa_flags = SA_RESTART;
  for (const int signal : caught_signals()) {
    if (struct sigaction old{}; sigaction(signal, &action, &old) == 0) old_actions_.emplace_back(signal, old);
  }
}

Inbox::~Inbox() {
  for (const auto& [signal, old] : old_actions_) sigaction(signal, &old, nullptr);
  pthread_sigmask(SIG_SETMASK, &old_mask_, nullptr);
}

void Inbox::open() const {
  sigset_t mask = old_mask_;
  for (const auto& [signal, old] : old_actions_) sigdelset(&mask, signal);
  pthread_sigmask(SIG_SETMASK, &mask, nullptr);
}

void Inbox::restore_for_program() const {
  for (const auto& [signal, old] : old_actions_) std::signal(signal, old.sa_handler == SIG_IGN ? SIG_IGN : SIG_DFL);
  // A Python host ignores these two of its own accord.
  std::signal(SIGPIPE, SIG_DFL);
  std::signal(SIGXFSZ, SIG_DFL);
  pthread_sigmask(SIG_SETMASK, &old_mask_, nullptr);
}

SignalProbe::SignalProbe(const Inbox& inbox, const std::vector<std::string>& command) {
  auto [ours, theirs] = socket_pair();
  pid_ = fork();
  if (pid_ < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid_ == 0) {
    ours.reset();
    run_probe(theirs.get(), inbox, command);
  }
  socket_ = std::move(ours);
}

SignalProbe::~SignalProbe() {
  kill(pid_, SIGKILL);
  waitpid(pid_, nullptr, 0);
}

std::string SignalProbe::take() {
  std::string signals = receive(socket_);
  std::erase(signals, kRollCall);
  return signals;
}

std::string SignalProbe::take_all() {
  constexpr int kPatienceMs = 1000;
  std::string signals = take();
  send_byte(fd(), kRollCall);
  while (fd() >= 0 && std::erase(signals, kRollCall) == 0) {
    pollfd answer{fd(), POLLIN, 0};
    if (poll(&answer, 1, kPatienceMs) == 0) break;
    signals += receive(socket_);
  }
  return signals;
}

void SignalProbe::resume() const { kill(pid_, SIGCONT); }

}  // namespace firstfault::supervise
