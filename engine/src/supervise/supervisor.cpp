#include <poll.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <deque>
#include <map>
#include <stdexcept>
#include <system_error>

#include "firstfault/supervise.h"
#include "supervise/processes.h"
#include "supervise/signals.h"

#ifdef __linux__
#include <sys/prctl.h>
#endif

namespace firstfault {
namespace {

using Clock = std::chrono::steady_clock;

// A scheduler signals the processes of a job one by one. Signals this close together count as one sending.
constexpr std::chrono::milliseconds kSameSending{50};

std::vector<char*> pointers(const std::vector<std::string>& words) {
  std::vector<char*> result;
  result.reserve(words.size() + 1);
  for (const std::string& word : words) result.push_back(const_cast<char*>(word.c_str()));
  result.push_back(nullptr);
  return result;
}

pid_t spawn(const std::vector<std::string>& command, const std::vector<std::string>& environment,
            const supervise::Inbox& inbox) {
  std::vector<char*> argv = pointers(command);
  std::vector<char*> envp = pointers(environment);
  auto [failures, child_end] = supervise::socket_pair();
  const pid_t parent = getpid();
  const pid_t pid = fork();
  if (pid < 0) throw std::system_error(errno, std::generic_category(), "fork");
  if (pid == 0) {
#ifdef __linux__
    prctl(PR_SET_PDEATHSIG, SIGKILL);
#endif
    if (getppid() != parent) _exit(1);
    inbox.restore_for_program();
    environ = envp.data();
    execvp(argv[0], argv.data());
    const int error = errno;
    _exit(write(child_end.get(), &error, sizeof error) < 0 ? 126 : 127);
  }
  child_end.reset();
  if (int error = 0; read(failures.get(), &error, sizeof error) > 0) {
    waitpid(pid, nullptr, 0);
    throw std::system_error(error, std::generic_category(), command.front());
  }
  return pid;
}

// Lets a signal do to this process what it does by default.
void suffer(int signal) {
  struct sigaction by_default{};
  struct sigaction old{};
  by_default.sa_handler = SIG_DFL;
  sigaction(signal, &by_default, &old);
  raise(signal);
  sigaction(signal, &old, nullptr);
}

}  // namespace

struct Supervisor::State {
  State(const std::vector<std::string>& command, const std::vector<std::string>& environment)
      : probe(inbox, command), program(spawn(command, environment, inbox)) {
    inbox.open();
  }

  void note_probed(const std::string& signals) {
    for (const char signal : signals) probed[signal] = Clock::now();
  }

  void collect() {
    note_probed(probe.take());
    for (const char signal : inbox.take()) {
      if (signal == SIGTSTP || signal == SIGCONT) asked_to_stop = signal == SIGTSTP;
      if (signal != SIGCHLD) undecided.emplace_back(signal, Clock::now());
    }
  }

  void pass_on_due() {
    while (!undecided.empty() && undecided.front().second + kSameSending <= Clock::now()) {
      const auto [signal, arrived] = undecided.front();
      undecided.pop_front();
      if (signal == SIGCONT && !seen_since(signal, arrived)) {
        probe.resume();
      } else {
        note_probed(probe.take_all());
        if (seen_since(signal, arrived) && getpgid(program) == getpgrp()) continue;
      }
      kill(program, signal);
    }
  }

  [[nodiscard]] bool seen_since(int signal, Clock::time_point arrived) const {
    const auto seen = probed.find(signal);
    return seen != probed.end() && seen->second + kSameSending >= arrived;
  }

  void reap() {
    int status = 0;
    while (!exit && waitpid(program, &status, WNOHANG | WUNTRACED | WCONTINUED) == program) {
      stopped = WIFSTOPPED(status);
      if (WIFEXITED(status)) exit = Exit{WEXITSTATUS(status), 0};
      if (WIFSIGNALED(status)) exit = Exit{0, WTERMSIG(status)};
    }
    // The shell gets its prompt back only when we stop, and should only if the program obeyed Ctrl-Z.
    if (stopped && std::exchange(asked_to_stop, false)) {
      std::erase_if(undecided, [](const auto& entry) { return entry.first == SIGTSTP; });
      suffer(SIGTSTP);
    }
  }

  supervise::Inbox inbox;
  supervise::SignalProbe probe;
  pid_t program;
  std::optional<Exit> exit;
  bool stopped = false;
  bool asked_to_stop = false;
  std::deque<std::pair<int, Clock::time_point>> undecided;
  std::map<int, Clock::time_point> probed;
  std::vector<supervise::Process> signalled;
};

Supervisor::Supervisor(const std::vector<std::string>& command, const std::vector<std::string>& environment) {
  if (command.empty()) throw std::invalid_argument("the command is empty");
  state_ = std::make_unique<State>(command, environment);
}

Supervisor::~Supervisor() {
  if (state_->exit) return;
  kill(state_->program, SIGKILL);
  waitpid(state_->program, nullptr, 0);
}

std::optional<Exit> Supervisor::wait(std::chrono::milliseconds limit) {
  State& state = *state_;
  const Clock::time_point deadline = Clock::now() + limit;
  for (;;) {
    state.collect();
    state.reap();
    if (state.exit) return state.exit;
    state.pass_on_due();
    if (Clock::now() >= deadline) return std::nullopt;
    const auto wake = state.undecided.empty() ? deadline : state.undecided.front().second + kSameSending;
    const auto rest = std::chrono::ceil<std::chrono::milliseconds>(std::min(wake, deadline) - Clock::now());
    std::array<pollfd, 2> sources{{{state.inbox.fd(), POLLIN, 0}, {state.probe.fd(), POLLIN, 0}}};
    poll(sources.data(), sources.size(), std::max(0, static_cast<int>(rest.count())));
  }
}

void Supervisor::signal_all(int signal) {
  const pid_t program = state_->exit ? 0 : state_->program;
  state_->signalled = supervise::family(program, state_->signalled);
  if (program != 0) kill(program, signal);
  for (const supervise::Process& process : state_->signalled) {
    if (process.pid != program) kill(process.pid, signal);
  }
}

std::uint64_t Supervisor::bytes_written() const {
  std::uint64_t total = 0;
  for (const supervise::Process& process : supervise::family(state_->exit ? 0 : state_->program)) {
    total += supervise::bytes_written(process.pid);
  }
  return total;
}

void die_by(int signal) {
  const rlimit no_core{0, 0};
  setrlimit(RLIMIT_CORE, &no_core);
  sigset_t only;
  sigemptyset(&only);
  sigaddset(&only, signal);
  pthread_sigmask(SIG_UNBLOCK, &only, nullptr);
  suffer(signal);
  _exit(128 + signal);  // the first process of a container cannot be killed by its own signals
}

}  // namespace firstfault
