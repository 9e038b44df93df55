#include "state/names.h"

#include <algorithm>
#include <initializer_list>
#include <span>
#include <string>
#include <vector>

#include "firstfault/state.h"

namespace firstfault {
namespace {

using Parts = std::span<const std::string>;

std::vector<std::string> split(std::string_view text, std::string_view separators) {
  std::vector<std::string> parts;
  bool open = false;
  for (const char letter : text) {
    const bool separator = separators.find(letter) != std::string_view::npos;
    if (!separator && !open) parts.emplace_back();
    if (!separator) parts.back() += letter >= 'A' && letter <= 'Z' ? static_cast<char>(letter - 'A' + 'a') : letter;
    open = !separator;
  }
  return parts;
}

std::vector<std::string> parts_of(std::string_view name) {
  if (name.ends_with(":0")) name.remove_suffix(2);  // TensorFlow's output number
  return split(name, "./[]()'\": ");
}

bool among(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

bool any_among(Parts parts, std::initializer_list<std::string_view> words) {
  return std::ranges::any_of(parts, [&](const std::string& part) { return among(part, words); });
}

bool is_number(std::string_view part) { return part.find_first_not_of("0123456789") == std::string_view::npos; }

// Keras numbers the second object of a class: "adam_1".
std::string_view unnumbered(std::string_view part) { return part.substr(0, part.find_last_not_of("0123456789_") + 1); }

bool names_optimizer(std::string_view part) {
  return any_among(split(unnumbered(part), "_"), {"opt", "optim", "optimizer", "optimizers", "optimiser", "adagrad"});
}

// A PyTorch optimizer's state_dict() has no name of its own when it is saved alone: "state.3.sum".
bool under_optimizer(Parts parts) {
  if (parts.size() == 3 && parts[0] == "state" && is_number(parts[1])) return true;
  return std::ranges::any_of(parts.first(parts.size() - 1), names_optimizer);
}

bool is_torch_second_moment(Parts parts) {
  const std::string& leaf = parts.back();
  if (among(leaf, {"exp_avg_sq", "max_exp_avg_sq", "exp_avg_sq_row", "exp_avg_sq_col", "square_avg", "acc_delta"})) {
    return true;
  }
  return among(leaf, {"sum", "variance", "row_var", "col_var"}) && under_optimizer(parts) &&
         !any_among(parts, {"mu", "trace", "params"});
}

// Optax puts the field before the parameter's own name, which may itself be `nu`: only the first field counts.
bool is_optax_second_moment(Parts parts) {
  auto field = std::ranges::find_if(
      parts, [](const std::string& part) { return names_optimizer(part) || part.starts_with("scaleby"); });
  if (field == parts.end()) return false;
  field = std::find_if_not(field + 1, parts.end(), [](const std::string& part) {
    return is_number(part) || part.ends_with("state") || part.ends_with("states");
  });
  return field != parts.end() && among(*field, {"nu", "nu_max", "sum_of_squares", "v_row", "v_col"});
}

// Elsewhere, as in SGD, a velocity has a sign.
bool is_keras_second_moment(Parts parts) {
  const auto optimizer = std::ranges::find_if(parts, [](const std::string& part) {
    return among(unnumbered(part), {"adam", "adamw", "nadam", "lamb", "rmsprop", "adagrad"});
  });
  if (optimizer == parts.end() || optimizer + 1 == parts.end()) return false;
  const std::string& leaf = parts.back();
  // tf_keras names the slot before the parameter, and its legacy optimizers after it.
  const std::string& first = optimizer[1];
  if (first == "m" || among(leaf, {"m", "momentum", "mg"})) return false;
  if (parts.end() - optimizer > 2 && among(first, {"v", "vhat", "velocity", "accumulator"})) return true;
  if (among(leaf, {"v", "vhat", "rms", "accumulator"})) return true;
  return leaf == "velocity" || leaf.ends_with("_velocity") || leaf.ends_with("_velocity_hat") ||
         (leaf.ends_with("_accumulator") && !leaf.ends_with("_gradient_accumulator"));
}

Role role_of_parts(Parts parts) {
  if (parts.empty()) return Role::ordinary;
  if (is_torch_second_moment(parts) || is_optax_second_moment(parts) || is_keras_second_moment(parts)) {
    return Role::second_moment;
  }
  const std::string& leaf = parts.back();
  if (among(leaf, {"running_var", "running_variance", "moving_var", "moving_variance"})) return Role::variance;
  return leaf == "var" && any_among(parts, {"batch_stats"}) ? Role::variance : Role::ordinary;
}

}  // namespace

Role role_of(std::string_view name) { return role_of_parts(parts_of(name)); }

bool state::is_statistic(std::string_view name) {
  std::vector<std::string> parts = parts_of(name);
  if (!parts.empty() && parts.back() == "value") parts.pop_back();  // Flax NNX wraps each array in a variable
  if (parts.empty()) return false;
  const std::string_view leaf = unnumbered(parts.back());
  return any_among(parts, {"batch_stats"}) || leaf.ends_with("num_batches_tracked") ||
         any_among(split(leaf, "_"), {"running", "moving", "ema", "counter"}) ||
         among(leaf, {"mean", "var", "variance", "std", "count", "step", "steps", "global_step", "iteration",
                      "iterations", "n_averaged", "min_val", "max_val", "weight_u", "exp_avg", "momentum_buffer"});
}

state::Purpose state::purpose_of(std::string_view name) {
  std::vector<std::string> parts = parts_of(name);
  while (!parts.empty() && is_number(parts.back())) parts.pop_back();  // an item of a list is named by the list
  if (parts.empty()) return Purpose::unknown;
  const std::string& leaf = parts.back();
  const std::vector<std::string> words = split(unnumbered(leaf), "_-");
  if (words.empty()) return Purpose::unknown;

  if (among(leaf, {"min_val", "min_vals"})) return Purpose::running_min;
  if (among(leaf, {"max_val", "max_vals"})) return Purpose::running_max;
  if (words.back().ends_with("mask") || words.back().ends_with("masks")) return Purpose::mask;
  if (any_among(words, {"momentum", "velocity"}) || among(leaf, {"exp_avg", "exp_inf", "grad_avg"})) {
    return Purpose::learned;
  }
  if (any_among(words, {"bias", "biases"})) return Purpose::bias;
  if (any_among(words, {"log", "logp", "logits", "logprobs", "transitions"})) return Purpose::log_domain;
  if (any_among(words, {"best", "worst", "min", "max", "minimum", "maximum", "low", "high", "lower", "upper", "bound",
                        "bounds", "boundaries", "limit", "limits", "edges", "threshold", "thresholds", "inf"})) {
    return Purpose::bound;
  }
  if (any_among(words, {"weight", "weights", "kernel", "gamma", "beta", "embedding", "embeddings", "mean"})) {
    return Purpose::learned;
  }
  return Purpose::unknown;
}

}  // namespace firstfault
