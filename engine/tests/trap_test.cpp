// The blame for a fault in training is tested through the launcher, in tests/integration/torch/test_trap.py.
#include "firstfault/trap.h"

#include "check.h"

#if defined(__x86_64__) && defined(__linux__)

#include <immintrin.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cfenv>
#include <cmath>
#include <csignal>
#include <thread>

using namespace firstfault;

namespace {

volatile double zero = 0, minus_one = -1, infinity = INFINITY;

struct Armed {
  Armed() {
    [[maybe_unused]] static const bool prepared = trap::prepare({});
    trap::arm();
  }
  ~Armed() { trap::disarm(); }
};

[[gnu::noinline]] double quotient() { return zero / zero; }
[[gnu::noinline]] double logarithm() { return std::log(minus_one) + zero; }
[[gnu::noinline]] double wrapped_logarithm() { return std::log10(static_cast<float>(minus_one)) + zero; }
[[gnu::noinline]] double difference() { return static_cast<float>(infinity) - static_cast<float>(infinity); }

[[gnu::noinline, gnu::target("avx2,fma")]] double last_of_a_wide_product() {
  const __m256d sum = _mm256_fmadd_pd(_mm256_set_pd(infinity, 1, 2, 3), _mm256_set1_pd(zero), _mm256_set1_pd(5));
  std::array<double, 4> lanes{};
  _mm256_storeu_pd(lanes.data(), sum);
  return lanes[0] == 5 ? lanes[3] : 0;
}

// Every call comes from one place, and so reaches the same site.
[[gnu::noinline]] void check_site(double (*function)(), std::string_view operation) {
  const auto plain = std::bit_cast<std::uint64_t>(function());
  const std::size_t number = trap::site_count();
  std::array<double, 3> results{};
  const volatile std::size_t turns = results.size();
  for (std::size_t turn = 0; turn < turns; ++turn) {
    const Armed armed;
    trap::begin_experiment(std::span(&number, turn / 2));
    results[turn] = function();
    trap::end_experiment();
  }
  CHECK_EQ(trap::site_count(), number + 1);
  CHECK_EQ(trap::site(number).operation, operation);
  CHECK_EQ(trap::site(number).count, 3U);
  CHECK_EQ(std::bit_cast<std::uint64_t>(results[1]), plain);
  CHECK_EQ(results[2], 1.0);
}

}  // namespace

TEST(each_nan_is_noted_and_is_unchanged_unless_it_is_sanitized) {
  check_site(quotient, "divide");
  check_site(difference, "subtract");
  check_site(logarithm, "");
  check_site(wrapped_logarithm, "");
  if (__builtin_cpu_supports("fma") && __builtin_cpu_supports("avx2")) {
    check_site(last_of_a_wide_product, "multiply-add");
  }
}

TEST(comparing_converting_and_passing_on_a_nan_make_no_site) {
  const volatile double nan = NAN;
  const std::size_t before = trap::site_count();
  std::feclearexcept(FE_ALL_EXCEPT);
  const Armed armed;
  CHECK(!(nan < zero));
  CHECK_EQ(_mm_cvttsd_si32(_mm_set_sd(nan)), INT32_MIN);
  CHECK(std::isnan(nan + zero));
  CHECK(std::fetestexcept(FE_INVALID) != 0);
  CHECK_EQ(trap::site_count(), before);
}

TEST(a_flood_of_nans_disarms_the_thread) {
  const std::size_t number = trap::site_count();
  const Armed armed;
  for (int turn = 0; turn < 100'000; ++turn) CHECK(std::isnan(quotient()));
  CHECK(trap::site(number).count < 5000);
}

TEST(a_thread_that_blocks_signals_survives) {
  const Armed armed;
  std::thread([] {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, nullptr);
    trap::arm();
    CHECK(std::isnan(quotient()));
  }).join();
}

TEST(another_handler_gets_real_faults_and_no_traps) {
  const pid_t child = fork();
  if (child == 0) {
    static volatile int status = 1;
    const Armed armed;
    std::signal(SIGFPE, [](int) { _exit(status); });
    if (!std::isnan(quotient())) _exit(2);
    trap::arm();
    if (!std::isnan(quotient())) _exit(3);
    status = 42;
    raise(SIGFPE);
    _exit(4);
  }
  int status = 0;
  waitpid(child, &status, 0);
  CHECK_EQ(WEXITSTATUS(status), 42);
}

#else

TEST(there_are_no_traps_here) { CHECK(!firstfault::trap::prepare({})); }

#endif
