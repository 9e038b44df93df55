// Signals to a group, terminals and inherited state are tested through the launcher, in tests/e2e/run/test_signals.py.
#include "firstfault/supervise.h"

#include <unistd.h>

#include <csignal>
#include <system_error>

#include "check.h"

using namespace firstfault;
using namespace std::chrono_literals;

namespace {

Exit end_of(Supervisor& program) { return program.wait(30s).value_or(Exit{-1, -1}); }

}  // namespace

TEST(the_program_gets_its_environment_and_gives_its_status) {
  Supervisor program({"sh", "-c", "exit $WANTED"}, {"WANTED=7"});
  CHECK_EQ(end_of(program).status, 7);
  CHECK_EQ(end_of(program).signal, 0);
}

TEST(a_signal_to_the_supervisor_is_passed_on) {
  Supervisor program({"sleep", "60"}, {});
  CHECK(!program.wait(1ms));
  kill(getpid(), SIGUSR1);
  CHECK_EQ(end_of(program).signal, SIGUSR1);
}

TEST(the_program_can_be_ended) {
  Supervisor program({"sleep", "60"}, {});
  program.signal_all(SIGTERM);
  CHECK_EQ(end_of(program).signal, SIGTERM);
}

TEST(a_missing_program_is_an_error_that_leaves_our_handlers_as_they_were) {
  std::signal(SIGHUP, SIG_IGN);
  int code = 0;
  try {
    const Supervisor program({"/no/such/program"}, {});
  } catch (const std::system_error& error) {
    code = error.code().value();
  }
  CHECK_EQ(code, ENOENT);
  CHECK(std::signal(SIGHUP, SIG_DFL) == SIG_IGN);
}
