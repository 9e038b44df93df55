#include "supervise/processes.h"

#include <sys/syscall.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <string>

#include "firstfault/supervise.h"
#include "supervise/stat.h"

namespace firstfault::supervise {
namespace {

constexpr long kPidfdOpen = 434;  // on every architecture; older headers lack its name

Stat stat_of(const std::string& folder) {
  std::string text;
  std::getline(std::ifstream(folder + "/stat"), text, '\0');
  return Stat(text);
}

std::vector<pid_t> ids_after(const std::string& path, const std::string& label) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (!line.starts_with(label)) continue;
    std::istringstream rest(line.substr(label.size()));
    return {std::istream_iterator<pid_t>(rest), {}};
  }
  return {};
}

bool is_own_proc() {
  std::error_code error;
  return std::filesystem::read_symlink("/proc/self", error) == std::to_string(getpid());
}

// Returns the id under which /proc lists a process of our namespace, or 0.
pid_t listed_id(pid_t pid) {
  if (pid <= 0 || is_own_proc()) return std::max(pid, 0);
  const Descriptor process = open_process(pid);
  const std::vector<pid_t> ids = ids_after("/proc/self/fdinfo/" + std::to_string(process.get()), "Pid:");
  return ids.empty() ? 0 : std::max(ids.front(), 0);
}

// Returns the id, in our namespace, of what /proc lists in this folder, or 0.
pid_t own_id(const std::filesystem::path& folder) {
  const std::size_t depth = ids_after("/proc/self/status", "NSpid:").size();
  const std::vector<pid_t> ids = ids_after(folder / "status", "NSpid:");
  return depth > 0 && depth <= ids.size() ? ids[depth - 1] : 0;
}

std::vector<std::filesystem::path> entries_of(const std::string& folder) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    entries.push_back(entry->path());
  }
  return entries;
}

}  // namespace

Descriptor open_process(pid_t pid) noexcept { return Descriptor(static_cast<int>(syscall(kPidfdOpen, pid, 0))); }

std::vector<Process> family(pid_t root, std::vector<Process> known) {
  root = listed_id(root);
  for (Process& process : known) process.pid = listed_id(process.pid);
  std::vector<Process> found;
  std::multimap<pid_t, Process> others_by_parent;
  for (const std::filesystem::path& folder : entries_of("/proc")) {
    const auto pid = static_cast<pid_t>(std::strtol(folder.filename().c_str(), nullptr, 10));
    if (pid <= 0) continue;
    const Stat stat = stat_of(folder);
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
  if (is_own_proc()) return found;
  for (Process& process : found) process.pid = own_id("/proc/" + std::to_string(process.pid));
  std::erase_if(found, [](const Process& process) { return process.pid == 0; });
  return found;
}

std::uint64_t bytes_written(pid_t pid) {
  std::ifstream file(proc_folder(pid) + "/io");
  std::string name;
  for (std::uint64_t value = 0; file >> name >> value;) {
    if (name == "wchar:") return value;
  }
  return 0;
}

std::span<char> own_command_line() {
  const Stat stat = stat_of("/proc/self");
  const std::uint64_t start = stat[Stat::kArgumentsStart];
  const std::uint64_t end = stat[Stat::kArgumentsEnd];
  if (start == 0 || end <= start) return {};
  return {reinterpret_cast<char*>(start), end - start};
}

}  // namespace firstfault::supervise

namespace firstfault {

std::string proc_folder(pid_t pid, pid_t thread) {
  std::string folder = "/proc/" + std::to_string(supervise::listed_id(pid));
  if (thread == 0) return folder;
  if (supervise::is_own_proc()) return folder + "/task/" + std::to_string(thread);
  for (const std::filesystem::path& task : supervise::entries_of(folder + "/task")) {
    if (supervise::own_id(task) == thread) return task;
  }
  return folder + "/task/0";
}

std::vector<pid_t> descendants(pid_t pid) {
  std::vector<pid_t> found;
  for (const supervise::Process& process : supervise::family(pid)) {
    if (process.pid != pid) found.push_back(process.pid);
  }
  return found;
}

}  // namespace firstfault
