#include "crash/lines.h"

#include <fcntl.h>
#include <poll.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <climits>
#include <csignal>
#include <cstdlib>
#include <sstream>

#include "descriptor.h"

namespace firstfault::crash {
namespace {

using Clock = std::chrono::steady_clock;

std::string read_until(int fd, Clock::time_point deadline) {
  std::string text;
  std::array<char, 4096> chunk{};
  for (pollfd source{fd, POLLIN, 0}; Clock::now() < deadline;) {
    if (poll(&source, 1, 50) <= 0) continue;
    const ssize_t got = read(fd, chunk.data(), chunk.size());
    if (got == 0 || (got < 0 && errno != EINTR)) break;
    if (got > 0) text.append(chunk.data(), static_cast<std::size_t>(got));
  }
  return text;
}

std::string output_of(std::vector<std::string> command, Clock::time_point deadline) {
  std::array<int, 2> ends{};
  if (Clock::now() >= deadline || pipe2(ends.data(), O_CLOEXEC) != 0) return {};
  const Descriptor reader(ends[0]);
  Descriptor writer(ends[1]);
  std::vector<char*> argv;
  argv.reserve(command.size() + 1);
  for (std::string& word : command) argv.push_back(word.data());
  argv.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, writer.get(), STDOUT_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&actions, STDERR_FILENO, "/dev/null", O_WRONLY, 0);
  std::array<char*, 1> no_environment{};  // DEBUGINFOD_URLS would send it to the network
  pid_t child = 0;
  const int error = posix_spawnp(&child, argv[0], &actions, nullptr, argv.data(), no_environment.data());
  posix_spawn_file_actions_destroy(&actions);
  if (error != 0) return {};
  writer.reset();
  std::string text = read_until(reader.get(), deadline);
  if (Clock::now() >= deadline) kill(child, SIGKILL);
  while (waitpid(child, nullptr, 0) < 0 && errno == EINTR) {
  }
  return text;
}

// `place` is "file:line", perhaps followed by " (discriminator 2)". Question marks stand for what is unknown.
SourceLine parse(const std::string& function, const std::string& place) {
  SourceLine parsed{function == "??" ? "" : function, {}, 0};
  if (const std::size_t colon = place.rfind(':'); colon != std::string::npos && !place.starts_with("??")) {
    const long line = std::strtol(&place[colon + 1], nullptr, 10);
    if (line > 0 && line <= INT_MAX) parsed = {parsed.function, place.substr(0, colon), static_cast<int>(line)};
  }
  return parsed;
}

}  // namespace

SourceLines parse_source_lines(const std::string& text) {
  SourceLines found;
  std::istringstream output(text);
  std::uint64_t address = 0;
  for (std::string line, place; std::getline(output, line);) {
    if (line.starts_with("0x")) {
      address = std::strtoull(line.c_str(), nullptr, 16);
    } else if (std::getline(output, place)) {
      found[address].push_back(parse(line, place));
    }
  }
  return found;
}

SourceLines source_lines(const std::string& module, const std::set<std::uint64_t>& addresses,
                         Clock::time_point deadline) {
  // LLVM's is faster, and binutils 2.40 names the wrong file for some DWARF 5.
  for (const char* tool : {"llvm-addr2line", "addr2line"}) {
    std::vector<std::string> command{tool, "-a", "-f", "-i", "-e", module};
    for (const std::uint64_t address : addresses) {
      std::ostringstream word;
      word << "0x" << std::hex << address;
      command.push_back(word.str());
    }
    if (SourceLines found = parse_source_lines(output_of(std::move(command), deadline)); !found.empty()) return found;
  }
  return {};
}

}  // namespace firstfault::crash
