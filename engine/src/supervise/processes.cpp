#include "supervise/processes.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "supervise/stat.h"

namespace firstfault::supervise {
namespace {

Stat stat_of(const std::string& process) {
  std::string text;
  std::getline(std::ifstream("/proc/" + process + "/stat"), text, '\0');
  return Stat(text);
}

}  // namespace

std::vector<Process> family(pid_t root, const std::vector<Process>& known) {
  std::vector<Process> found;
  std::multimap<pid_t, Process> others_by_parent;
  std::error_code error;
  for (std::filesystem::directory_iterator entry("/proc", error), end; !error && entry != end; entry.increment(error)) {
    const std::string name = entry->path().filename();
    const auto pid = static_cast<pid_t>(std::strtol(name.c_str(), nullptr, 10));
    if (pid <= 0) continue;
    const Stat stat = stat_of(name);
    const Process process{pid, stat[Stat::kStarted]};
    if (pid == root || std::ranges::find(known, process) != known.end()) {
      found.push_back(process);
    } else {
      others_by_parent.emplace(static_cast<pid_t>(stat[Stat::kParent]), process);
    }
  }
  for (std::size_t next = 0; next < found.size(); ++next) {
    const auto [first, last] = others_by_parent.equal_range(found[next].pid);
    for (auto child = first; child != last; ++child) found.push_back(child->second);
  }
  return found;
}

std::uint64_t bytes_written(pid_t pid) {
  std::ifstream file("/proc/" + std::to_string(pid) + "/io");
  std::string name;
  for (std::uint64_t value = 0; file >> name >> value;) {
    if (name == "wchar:") return value;
  }
  return 0;
}

std::span<char> own_command_line() {
  const Stat stat = stat_of("self");
  const std::uint64_t start = stat[Stat::kArgumentsStart];
  const std::uint64_t end = stat[Stat::kArgumentsEnd];
  if (start == 0 || end <= start) return {};
  return {reinterpret_cast<char*>(start), end - start};
}

}  // namespace firstfault::supervise
