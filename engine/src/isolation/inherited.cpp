// Separates a forked child from the descriptors and the memory that it shares with its parent.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <map>

#include "crash/maps.h"
#include "descriptor.h"
#include "firstfault/isolation.h"
#include "isolation/paths.h"

namespace firstfault::isolation {
namespace {

// Shared memory that no file holds is copied up to this size in all, the smallest first. The rest is made read-only.
constexpr std::size_t kMostCopiedBytes = std::size_t{128} << 20U;

Descriptor reopened(int fd, int flags) {
  Descriptor own(open(link_to(fd).c_str(), O_RDONLY | O_NONBLOCK | (flags & O_APPEND)));
  if (own.get() >= 0) lseek(own.get(), lseek(fd, 0, SEEK_CUR), SEEK_SET);
  return own;
}

// Makes a pipe that gives what is waiting in `fd`, and then ends. tee() takes nothing out of the original.
Descriptor copy_of_pipe(int fd) {
  std::array<int, 2> ends{};
  if (pipe(ends.data()) != 0) return Descriptor();
  const Descriptor writer(ends[1]);
  fcntl(writer.get(), F_SETPIPE_SZ, fcntl(fd, F_GETPIPE_SZ));
  tee(fd, writer.get(), INT_MAX, SPLICE_F_NONBLOCK);
  return Descriptor(ends[0]);
}

Descriptor own_version(int fd) {
  struct stat status{};
  const int flags = fcntl(fd, F_GETFL);
  if (fd <= STDERR_FILENO || fstat(fd, &status) != 0 || (flags & O_ACCMODE) == O_WRONLY) return Descriptor();
  if (S_ISFIFO(status.st_mode)) return copy_of_pipe(fd);
  const bool is_random = S_ISCHR(status.st_mode) && target_of(link_to(fd)).view().ends_with("random");
  return S_ISREG(status.st_mode) || S_ISDIR(status.st_mode) || is_random ? reopened(fd, flags) : Descriptor();
}

struct Shared {
  char* start;
  std::size_t size;
  off_t offset;
  ino_t inode;
  std::string path;
};

bool map_privately(const Shared& shared, const Path& path) {
  struct stat status{};
  if (stat(path.c_str(), &status) != 0 || !S_ISREG(status.st_mode)) return false;
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  return file.get() >= 0 && mmap(shared.start, shared.size, PROT_READ | PROT_WRITE,
                                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file.get(), shared.offset) != MAP_FAILED;
}

// It reads through /proc, where a page past the end of a file is an error and not a SIGBUS.
bool replace_by_copy(const Shared& shared) {
  const Descriptor memory(open("/proc/self/mem", O_RDONLY | O_CLOEXEC));
  if (memory.get() < 0) return false;
  void* copy = mmap(nullptr, shared.size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return copy != MAP_FAILED && pread(memory.get(), copy, shared.size, reinterpret_cast<off_t>(shared.start)) > 0 &&
         mremap(copy, shared.size, shared.size, MREMAP_MAYMOVE | MREMAP_FIXED, shared.start) != MAP_FAILED;
}

}  // namespace

void detach_descriptors(int keep) noexcept {
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {  // the program may have used up its share
    files.rlim_cur = std::min(files.rlim_cur + 16, files.rlim_max);
    setrlimit(RLIMIT_NOFILE, &files);
  }
  const Descriptor null(open("/dev/null", O_RDWR));
  for_each_descriptor([&](int fd) {
    if (fd == keep || fd == null.get()) return;
    const Descriptor own = own_version(fd);
    dup3(own.get() >= 0 ? own.get() : null.get(), fd, fcntl(fd, F_GETFD) == FD_CLOEXEC ? O_CLOEXEC : 0);
  });
}

bool detach_memory(std::size_t most_bytes) {
  std::vector<Shared> mappings;
  crash::for_each_mapping([&](const crash::Mapping& mapping) {
    if (!mapping.is_shared || !mapping.is_writable) return;
    mappings.push_back({reinterpret_cast<char*>(mapping.start), mapping.end - mapping.start,
                        static_cast<off_t>(mapping.offset), mapping.inode, std::string(mapping.path)});
  });
  // A file that was deleted, as PyTorch's shared memory is, can be reached only through a descriptor.
  std::map<std::pair<ino_t, std::string>, int> open_files;
  for_each_descriptor([&](int fd) {
    if (struct stat status{}; fstat(fd, &status) == 0 && status.st_nlink == 0) {
      open_files[{status.st_ino, std::string(target_of(link_to(fd)).view())}] = fd;
    }
  });
  std::ranges::sort(mappings, {}, &Shared::size);
  std::size_t copied = 0;
  for (const Shared& shared : mappings) {
    const auto held = open_files.find({shared.inode, shared.path});
    if (map_privately(shared, held == open_files.end() ? Path(shared.path) : link_to(held->second))) continue;
    const bool is_copied = !is_gpu(Path(shared.path)) && copied + shared.size <= kMostCopiedBytes;
    copied += is_copied ? shared.size : 0;
    if (copied > most_bytes) return false;
    if (!is_copied || !replace_by_copy(shared)) mprotect(shared.start, shared.size, PROT_READ);
  }
  return true;
}

NothingNew::NothingNew() {
  getrlimit(RLIMIT_NOFILE, &files_);
  getrlimit(RLIMIT_NPROC, &processes_);
  const rlimit no_files{0, files_.rlim_max};
  const rlimit no_processes{0, processes_.rlim_max};
  setrlimit(RLIMIT_NOFILE, &no_files);
  setrlimit(RLIMIT_NPROC, &no_processes);
}

NothingNew::~NothingNew() {
  setrlimit(RLIMIT_NOFILE, &files_);
  setrlimit(RLIMIT_NPROC, &processes_);
}

pid_t fork_detached(int keep) {
  const pid_t parent = getpid();
  const pid_t child = fork();
  if (child != 0) return child;
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  if (getppid() != parent) _exit(1);
  setpgid(0, 0);
  detach_descriptors(keep);
  detach_memory();
  return 0;
}

}  // namespace firstfault::isolation
