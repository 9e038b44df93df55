#include "firstfault/crash.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <thread>

#include "check.h"
#include "firstfault/copies.h"
#include "firstfault/opens.h"

#undef NDEBUG
#include <cassert>

using namespace firstfault;
using namespace std::chrono_literals;

namespace victims {

volatile int zero = 0;

[[gnu::noinline, gnu::no_sanitize_undefined]] void divide() { zero = 7 / zero; }
[[gnu::noinline]] void follow_null() { reinterpret_cast<volatile int*>(zero)[2] = 1; }
[[gnu::noinline]] void trap() { __builtin_trap(); }
[[gnu::noinline]] void fail_assertion() { assert(zero > 0); }
[[gnu::noinline]] void throw_up() { throw std::out_of_range("no such bone"); }

[[gnu::noinline]] void call_null() {
  reinterpret_cast<void (*)()>(zero)();
  zero = 1;
}

[[gnu::noinline]] void recurse() {
  if (zero == 0) recurse();
  zero = 1;
}

[[gnu::noinline]] void spin() {
  while (zero == 0) {
  }
}

}  // namespace victims

namespace {

std::string scratch(const std::string& name) {
  return std::filesystem::temp_directory_path() / ("crash-test-" + std::to_string(getpid()) + "-" + name);
}

class Child {
 public:
  explicit Child(const std::function<void()>& body, bool held = false) {
    const std::string path = path_;
    const pid_t monitor = held ? getpid() : 0;
    pid_ = fork();
    if (pid_ == 0) {
      const rlimit no_core{0, 0};
      setrlimit(RLIMIT_CORE, &no_core);
      dup2(open("/dev/null", O_WRONLY), STDERR_FILENO);
      crash::arm();
      crash::open_crash_log(path, monitor);
      const crash::RecordScope scope(41, "bones/41.bin");
      body();
      _exit(0);
    }
    while (!std::filesystem::exists(path)) std::this_thread::sleep_for(1ms);
    crash_log = std::make_unique<crash::CrashLog>(path);
  }
  ~Child() { unlink(path_.c_str()); }

  // The signal that ended it, or else its status.
  [[nodiscard]] int end() const {
    int status = 0;
    waitpid(pid_, &status, 0);
    return WIFSIGNALED(status) ? WTERMSIG(status) : WEXITSTATUS(status);
  }

  std::unique_ptr<crash::CrashLog> crash_log;

 private:
  std::string path_ = scratch("crash-log");
  pid_t pid_;
};

std::string culprit(const crash::Evidence& evidence) {
  const std::vector<NativeFrame> stack = symbolize(evidence.stack);
  const NativeFrame* frame = innermost_own(stack);
  return frame == nullptr ? "" : frame->function;
}

crash::Evidence evidence_of(const Child& child) { return child.crash_log->crash().value_or(crash::Evidence{}); }

void expect(void (*victim)(), int signal, const std::string& reason, const std::string& function) {
  const Child child([victim] {
    std::thread([victim] {
      const crash::RecordScope inner(42);
      victim();
    }).join();
  });
  CHECK_EQ(child.end(), signal);
  const crash::Evidence evidence = evidence_of(child);
  CHECK_EQ(evidence.signal, signal);
  CHECK_EQ(evidence.reason.substr(0, reason.size()), reason);
  CHECK_EQ(culprit(evidence), "victims::" + function + "()");
  CHECK(child.crash_log->in_flight(evidence.thread).value_or(crash::InFlight{}).index == 42);
}

}  // namespace

TEST(each_crash_has_its_reason_and_its_function) {
#ifdef __x86_64__
  expect(victims::divide, SIGFPE, "integer division by zero", "divide");
  expect(victims::trap, SIGILL, "an illegal instruction", "trap");
#endif
  expect(victims::follow_null, SIGSEGV, "use of a null pointer (address 0x8)", "follow_null");
  expect(victims::call_null, SIGSEGV, "a call through a bad function pointer", "call_null");
  expect(victims::fail_assertion, SIGABRT, "Assertion `zero > 0' failed", "fail_assertion");
#ifndef UNDER_TSAN  // which has a stack and an `abort` of its own
  expect(victims::recurse, SIGSEGV, "stack overflow", "recurse");
  expect(victims::throw_up, SIGABRT, "nothing caught the C++ exception std::out_of_range: no such bone", "throw_up");
#endif
}

TEST(a_mapped_file_that_is_cut_short_is_named) {
  const std::string path = scratch("short");
  std::ofstream(path) << "abc";
  const Child child([&] {
    void* bytes = mmap(nullptr, 1U << 20U, PROT_READ, MAP_SHARED, open(path.c_str(), O_RDONLY), 0);
    _exit(static_cast<volatile char*>(bytes)[100000]);
  });
  CHECK_EQ(child.end(), SIGBUS);
  CHECK_EQ(evidence_of(child).reason,
           "a mapped file is cut short: byte 100000 of " + path + " was needed, and it has 3");
  unlink(path.c_str());
}

TEST(the_sample_survives_sigkill_and_a_closed_scope_does_not) {
  const Child child([] {
    {
      const crash::RecordScope finished(99);
    }
    raise(SIGKILL);
  });
  CHECK_EQ(child.end(), SIGKILL);
  CHECK(!child.crash_log->crash());
  CHECK(crash::describe(*child.crash_log).ends_with("in flight: sample 41 (bones/41.bin)\n"));
}

TEST(a_displaced_handler_still_runs) {
  const Child child([] {
    std::signal(SIGSEGV, [](int) { _exit(77); });
    crash::arm();
    victims::follow_null();
  });
  CHECK_EQ(child.end(), 77);
  CHECK(!evidence_of(child).fatal);
  CHECK_EQ(culprit(evidence_of(child)), "victims::follow_null()");
}

TEST(a_crashed_process_waits_for_its_monitor) {
  const Child child(victims::follow_null, true);
  while (!child.crash_log->is_held()) std::this_thread::sleep_for(1ms);
  std::this_thread::sleep_for(50ms);
  CHECK_EQ(waitpid(child.crash_log->pid(), nullptr, WNOHANG), 0);
  child.crash_log->release();
  CHECK_EQ(child.end(), SIGSEGV);
}

#ifndef UNDER_TSAN  // which holds a signal back until the next call into the C library
TEST(a_sample_shows_where_a_process_spins) {
  const Child child(victims::spin);
  std::string function;
  for (int tries = 0; tries < 100 && function != "victims::spin()"; ++tries) {
    function = culprit(child.crash_log->sample(5s).value_or(crash::Evidence{}));
  }
  CHECK_EQ(function, "victims::spin()");
  kill(child.crash_log->pid(), SIGKILL);
  CHECK_EQ(child.end(), SIGKILL);
}
#endif

#ifdef __x86_64__
TEST(a_sample_does_not_cut_a_sleep_short) {
  const Child child([] { _exit(usleep(600'000) == 0 ? 0 : 1); });
  std::this_thread::sleep_for(200ms);
  CHECK(child.crash_log->sample(5s).has_value());
  CHECK_EQ(child.end(), 0);
}
#endif

TEST(opened_files_are_listed_and_can_be_swapped) {
  const std::string log = scratch("log");
  const std::string other = scratch("other");
  std::ofstream(other) << 5;
  const Child child([&] {
    if (!crash::trace_opens(open(log.c_str(), O_WRONLY | O_CREAT, 0600), "/no/such/file", other)) _exit(1);
    int number = 2;
    std::ifstream("/no/such/file") >> number;
    _exit(number);
  });
  CHECK_EQ(child.end(), 5);
  std::string first;
  std::getline(std::ifstream(log), first, '\0');
  CHECK_EQ(first, "/no/such/file");
  unlink(log.c_str());
  unlink(other.c_str());
}

TEST(a_copy_aside_is_no_child_and_holds_no_pipe) {
  const Child child([] {
    std::signal(SIGCHLD, [](int) { _exit(1); });
    std::array<int, 2> ends{};
    if (pipe(ends.data()) != 0) _exit(2);
    const pid_t copy = crash::copy_aside();
    if (copy == 0) _exit(static_cast<int>(sleep(20)));
    close(ends[1]);
    char byte = 0;
    const bool closed_while_alive = read(ends[0], &byte, 1) == 0 && copy > 0 && kill(copy, SIGKILL) == 0;
    _exit(closed_while_alive && waitpid(-1, nullptr, WNOHANG | __WALL) < 0 ? 0 : 3);
  });
  CHECK_EQ(child.end(), 0);
}

TEST(addresses_of_this_process_are_named) {
  const std::array addresses{reinterpret_cast<std::uintptr_t>(&victims::fail_assertion), std::uintptr_t{16}};
  const std::vector<NativeFrame> stack = symbolize(locate(addresses));
  CHECK_EQ(stack.front().function, "victims::fail_assertion()");
  CHECK_EQ(stack.back().function, "");
}
