#include "firstfault/state.h"

#include <string>

#include "check.h"
#include "messages.h"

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

std::string status(std::string_view name, const Stats& stats, Before before = Before::unknown) {
  const auto found = check_state(name, stats, before);
  return !found ? "healthy" : found->key.starts_with("state.negative_") ? "negative" : "not finite";
}

bool gives(std::string_view parameters, std::string_view name, const Stats& stats, Before before = Before::unknown) {
  return check::written(check_state(name, stats, before).value_or(Message{})).find(parameters) != std::string::npos;
}

std::string misread(std::initializer_list<const char*> names, Role role) {
  std::string wrong;
  for (const char* name : names) {
    if (role_of(name) != role) wrong += std::string(name) + " ";
  }
  return wrong;
}

}  // namespace

TEST(variances_are_known_by_name) {
  CHECK_EQ(misread({"running_var", "layer1.0.bn1.running_var", "batch_normalization/moving_variance:0",
                    "batch_stats/BatchNorm_0/var", "['batch_stats']['bn']['var']"},
                   Role::variance),
           "");
}

TEST(second_moments_are_known_by_name) {
  CHECK_EQ(
      misread({"exp_avg_sq", "optimizer.state.0.max_exp_avg_sq", "fc.weight.square_avg", "state.3.sum",
               "optimizer_states.0.state.1.sum", "Adagrad.fc.weight.sum", "opt_state[0].nu['fc']['kernel']",
               "opt_state/1/inner_state/0/nu/w", "ScaleByAdamState.nu", "adam_1/dense_kernel_velocity",
               "rmsprop/dense_bias_velocity", "adagrad/dense_kernel_accumulator", "optimizer/vars/5 (Adam velocity)"},
              Role::second_moment),
      "");
  CHECK_EQ(misread({"Adam/v/dense/kernel:0", "Adam/dense/kernel/v:0", "RMSprop/dense/bias/rms"}, Role::second_moment),
           "");
  CHECK_EQ(misread({"Adam/m/attention/v:0", "Adam/v/kernel/m:0", "RMSprop/dense/bias/mg"}, Role::ordinary), "");
}

TEST(lookalikes_are_ordinary) {
  CHECK_EQ(misread({"", "...", "bn.running_mean", "log_running_var", "running_var.weight", "encoder.var", "meter.sum",
                    "sum", "lru.nu", "opt_state/0/mu/lru/nu", "opt_state/0/mu/head/variance", "opt.decoder.nu",
                    "SGD/dense_kernel_velocity", "particle_velocity", "adam/velocity_head_kernel_momentum",
                    "optimizer.state.0.exp_avg", "optics.sum", "adam/dense_bias_gradient_accumulator"},
                   Role::ordinary),
           "");
}

TEST(nan_is_always_invalid) {
  const Stats stats{.count = 3136, .nan = 196, .min = 0, .max = 1};
  for (const Before before : {Before::unknown, Before::finite, Before::infinite}) {
    CHECK_EQ(status("attention.mask", stats, before), "not finite");
  }
  CHECK(gives("name=fc.weight was_finite=0 value=NaN bad=196 count=3136 ", "fc.weight", stats));
}

TEST(squares_are_never_negative_or_infinite) {
  const Stats below{.count = 4, .min = -0.25, .max = 1};
  CHECK_EQ(status("bn.running_var", below), "negative");
  CHECK(gives("name=bn.running_var min=-0.25 ", "bn.running_var", below));
  CHECK_EQ(status("state.0.exp_avg_sq", below), "negative");
  CHECK_EQ(status("bn.running_mean", below), "healthy");
  CHECK_EQ(status("bn.running_var", Stats{.count = 4, .min = -0.0, .max = 0}), "healthy");
  CHECK_EQ(status("bn.running_var", Stats{}), "healthy");
  CHECK_EQ(status("bn.running_var", varied(1, 0), Before::infinite), "not finite");
  CHECK_EQ(status("state.0.exp_avg_sq", varied(1, 0, 1)), "not finite");
}

TEST(deliberate_infinities_are_healthy) {
  CHECK_EQ(status("attention.causal_mask", varied(0, 3)), "healthy");
  CHECK_EQ(status("head.bias", varied(0, 3)), "healthy");
  CHECK_EQ(status("crf.transitions", varied(0, 20)), "healthy");
  CHECK_EQ(status("alibi", varied(0, 480)), "healthy");
  CHECK_EQ(status("blocked", Stats{.count = 100, .inf = 1, .negative_inf = 1, .min = 0, .max = 0}), "healthy");
  CHECK_EQ(status("best_loss", varied(1, 0, 1)), "healthy");
  CHECK_EQ(status("callbacks.kth_value", varied(1, 0, 1)), "healthy");
  CHECK_EQ(status("action_high", varied(2, 0, 4)), "healthy");
  CHECK_EQ(status("bin_edges", varied(1, 1, 10)), "healthy");
}

TEST(infinities_in_weights_are_invalid) {
  CHECK_EQ(status("fc.weight", varied(1, 0)), "not finite");
  CHECK_EQ(status("fc.weight", varied(0, 600)), "not finite");
  CHECK_EQ(status("mask_head.weight", varied(0, 1)), "not finite");
  CHECK_EQ(status("lstm.weight_ih_l0", varied(1000, 0)), "not finite");
  CHECK_EQ(status("fc.bias", varied(1, 0, 1)), "not finite");
  CHECK_EQ(status("bn.running_mean", varied(0, 1000)), "not finite");
  CHECK_EQ(status("adam/dense_bias_momentum", varied(0, 1)), "not finite");
  CHECK_EQ(status("arr_0", varied(1, 0)), "not finite");
  CHECK_EQ(status("arr_0", varied(0, 2)), "not finite");
  CHECK_EQ(status("arr_0", varied(500, 500)), "not finite");
}

TEST(history_outweighs_looks) {
  CHECK(gives("was_finite=1 value=-Inf bad=3 count=1000 ", "head.bias", varied(0, 3), Before::finite));
  CHECK_EQ(status("scale", varied(1, 0, 1), Before::finite), "not finite");
  CHECK_EQ(status("distances", varied(7, 0), Before::infinite), "healthy");
}

TEST(masks_and_observers_may_be_written_again) {
  CHECK_EQ(status("cached_mask", varied(0, 3), Before::finite), "healthy");
  CHECK_EQ(status("observer.min_val", varied(1, 0, 1), Before::finite), "healthy");
  CHECK_EQ(status("observer.max_val", varied(0, 1, 1), Before::finite), "healthy");
  CHECK_EQ(status("observer.max_val", varied(1, 0, 1), Before::finite), "not finite");
}
