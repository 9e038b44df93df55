// check_scenes FILE...: runs a small simulator on each scene, and says which scene gives a NaN or kills it, and where.
// A scene is a text file: the number of lanes, and then each car's gap and speed.
#include <firstfault/crash.h>
#include <firstfault/scan.h>
#include <sys/wait.h>
#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <iostream>
#include <span>
#include <stdexcept>
#include <vector>

namespace simulator {

// It has two bugs: a road with no lanes is an integer division by zero, and a car at rest with no gap is 0 / 0.
std::vector<float> seconds_to_contact(const char* path) {
  std::ifstream scene(path);
  int lanes = 0;
  if (!(scene >> lanes)) throw std::runtime_error("the scene does not start with its number of lanes");
  std::vector<float> seconds;
  for (float gap = 0, speed = 0; scene >> gap >> speed;) {
    const int lane = static_cast<int>(seconds.size()) % lanes;
    seconds.push_back((gap + static_cast<float>(lane)) / speed);
  }
  return seconds;
}

}  // namespace simulator

namespace {

constexpr int kFault = 3;

int check(std::span<char*> paths, const std::string& crash_log) {
  firstfault::crash::open_crash_log(crash_log);
  firstfault::crash::arm();
  int status = 0;
  std::int64_t index = 0;
  for (const char* path : paths) {
    const firstfault::crash::RecordScope scope(index++, path);
    const std::vector<float> seconds = simulator::seconds_to_contact(path);
    const auto view = firstfault::ArrayView::flat(seconds.data(), firstfault::DType::float32, std::ssize(seconds));
    if (const firstfault::Stats stats = firstfault::scan(view); stats.bad()) {
      std::cerr << path << ": " << stats.nan << " NaN and " << stats.inf << " Inf in " << stats.count
                << " values, the first at " << stats.first_bad << '\n';
      status = kFault;
    }
  }
  return status;
}

}  // namespace

int main(int argc, char** argv) {
  std::string folder = std::filesystem::temp_directory_path() / "check_scenes-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return 1;
  const std::string crash_log = folder + "/crash-log";

  // The work is done in a child, so that a sound process is left to read the crash log.
  const pid_t worker = fork();
  if (worker == 0) return check(std::span(argv, static_cast<std::size_t>(argc)).subspan(1), crash_log);
  int status = 0;
  if (worker < 0 || waitpid(worker, &status, 0) < 0) return 1;
  if (WIFSIGNALED(status)) std::cerr << firstfault::crash::describe(firstfault::crash::CrashLog(crash_log));
  std::filesystem::remove_all(folder);
  return WIFSIGNALED(status) ? kFault : WEXITSTATUS(status);
}
