#include "firstfault/state.h"

#include <string>

#include "check.h"

using namespace firstfault;

namespace {

Stats varied(std::int64_t positive_inf, std::int64_t negative_inf, std::int64_t count = 1000) {
  Stats stats{.count = count, .inf = positive_inf + negative_inf, .negative_inf = negative_inf};
  if (stats.inf < count) {
    stats.min = 0.5;
    stats.max = 2;
  }
  return stats;
}

std::string code(std::string_view name, const Stats& stats, Before before = Before::unknown) {
  const auto verdict = check_state(name, stats, before);
  return verdict ? verdict->code : "healthy";
}

std::string cause(std::string_view name, const Stats& stats, Before before = Before::unknown) {
  return check_state(name, stats, before).value_or(Explanation{}).cause;
}

std::string misjudged(std::initializer_list<const char*> names, Role role) {
  std::string wrong;
  for (const char* name : names) {
    if (role_of(name) != role) wrong += std::string(name) + " ";
  }
  return wrong;
}

}  // namespace

TEST(variances_are_known_by_name) {
  CHECK_EQ(misjudged({"running_var", "layer1.0.bn1.running_var", "batch_normalization/moving_variance:0",
                      "batch_stats/BatchNorm_0/var", "['batch_stats']['bn']['var']"},
                     Role::variance),
           "");
}

TEST(second_moments_are_known_by_name) {
  CHECK_EQ(
      misjudged({"exp_avg_sq", "optimizer.state.0.max_exp_avg_sq", "fc.weight.square_avg", "state.3.sum",
                 "optimizer_states.0.state.1.sum", "Adagrad.fc.weight.sum", "opt_state[0].nu['fc']['kernel']",
                 "opt_state/1/inner_state/0/nu/w", "ScaleByAdamState.nu", "adam_1/dense_kernel_velocity",
                 "rmsprop/dense_bias_velocity", "adagrad/dense_kernel_accumulator", "optimizer/vars/5 (Adam velocity)"},
                Role::second_moment),
      "");
  CHECK_EQ(misjudged({"Adam/v/dense/kernel:0", "Adam/dense/kernel/v:0", "RMSprop/dense/bias/rms"}, Role::second_moment),
           "");
  CHECK_EQ(misjudged({"Adam/m/attention/v:0", "Adam/v/kernel/m:0", "RMSprop/dense/bias/mg"}, Role::ordinary), "");
}

TEST(lookalikes_are_ordinary) {
  CHECK_EQ(misjudged({"", "...", "bn.running_mean", "log_running_var", "running_var.weight", "encoder.var", "meter.sum",
                      "sum", "lru.nu", "opt_state/0/mu/lru/nu", "opt_state/0/mu/head/variance", "opt.decoder.nu",
                      "SGD/dense_kernel_velocity", "particle_velocity", "adam/velocity_head_kernel_momentum",
                      "optimizer.state.0.exp_avg", "optics.sum", "adam/dense_bias_gradient_accumulator"},
                     Role::ordinary),
           "");
}

TEST(nan_is_always_invalid) {
  const Stats stats{.count = 3136, .nan = 196, .min = 0, .max = 1};
  for (const Before before : {Before::unknown, Before::finite, Before::infinite}) {
    CHECK_EQ(code("attention.mask", stats, before), "FF0603");
  }
  CHECK_EQ(cause("fc.weight", stats), "fc.weight holds NaN in 196 of its 3,136 values.");
}

TEST(squares_are_never_negative_or_infinite) {
  const Stats below{.count = 4, .min = -0.25, .max = 1};
  CHECK_EQ(code("bn.running_var", below), "FF0604");
  CHECK(cause("bn.running_var", below).starts_with("bn.running_var goes down to -0.25,"));
  CHECK_EQ(code("state.0.exp_avg_sq", below), "FF0604");
  CHECK_EQ(code("bn.running_mean", below), "healthy");
  CHECK_EQ(code("bn.running_var", Stats{.count = 4, .min = -0.0, .max = 0}), "healthy");
  CHECK_EQ(code("bn.running_var", Stats{}), "healthy");
  CHECK_EQ(code("bn.running_var", varied(1, 0), Before::infinite), "FF0603");
  CHECK_EQ(code("state.0.exp_avg_sq", varied(1, 0, 1)), "FF0603");
}

TEST(deliberate_infinities_are_healthy) {
  CHECK_EQ(code("attention.causal_mask", varied(0, 3)), "healthy");
  CHECK_EQ(code("head.bias", varied(0, 3)), "healthy");
  CHECK_EQ(code("crf.transitions", varied(0, 20)), "healthy");
  CHECK_EQ(code("alibi", varied(0, 480)), "healthy");
  CHECK_EQ(code("blocked", Stats{.count = 100, .inf = 1, .negative_inf = 1, .min = 0, .max = 0}), "healthy");
  CHECK_EQ(code("best_loss", varied(1, 0, 1)), "healthy");
  CHECK_EQ(code("callbacks.kth_value", varied(1, 0, 1)), "healthy");
  CHECK_EQ(code("action_high", varied(2, 0, 4)), "healthy");
  CHECK_EQ(code("bin_edges", varied(1, 1, 10)), "healthy");
}

TEST(infinities_in_weights_are_invalid) {
  CHECK_EQ(code("fc.weight", varied(1, 0)), "FF0603");
  CHECK_EQ(code("fc.weight", varied(0, 600)), "FF0603");
  CHECK_EQ(code("mask_head.weight", varied(0, 1)), "FF0603");
  CHECK_EQ(code("lstm.weight_ih_l0", varied(1000, 0)), "FF0603");
  CHECK_EQ(code("fc.bias", varied(1, 0, 1)), "FF0603");
  CHECK_EQ(code("bn.running_mean", varied(0, 1000)), "FF0603");
  CHECK_EQ(code("adam/dense_bias_momentum", varied(0, 1)), "FF0603");
  CHECK_EQ(code("arr_0", varied(1, 0)), "FF0603");
  CHECK_EQ(code("arr_0", varied(0, 2)), "FF0603");
  CHECK_EQ(code("arr_0", varied(500, 500)), "FF0603");
}

TEST(history_outweighs_looks) {
  CHECK_EQ(cause("head.bias", varied(0, 3), Before::finite),
           "head.bias was finite and now holds -Inf in 3 of its 1,000 values.");
  CHECK_EQ(code("scale", varied(1, 0, 1), Before::finite), "FF0603");
  CHECK_EQ(code("distances", varied(7, 0), Before::infinite), "healthy");
}

TEST(masks_and_observers_may_be_written_again) {
  CHECK_EQ(code("cached_mask", varied(0, 3), Before::finite), "healthy");
  CHECK_EQ(code("observer.min_val", varied(1, 0, 1), Before::finite), "healthy");
  CHECK_EQ(code("observer.max_val", varied(0, 1, 1), Before::finite), "healthy");
  CHECK_EQ(code("observer.max_val", varied(1, 0, 1), Before::finite), "FF0603");
}
