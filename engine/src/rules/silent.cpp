// Faults that leave the loss and the weights finite.
#include "firstfault/silent.h"

#include <algorithm>
#include <cmath>

#include "rules/families.h"

namespace firstfault {

using namespace rules;

Explanation explain_clip(const ClipOverflow& clip) {
  auto tensors = clip.tensors;
  std::erase_if(tensors, [](const auto& tensor) { return !(tensor.second > 0); });
  std::ranges::stable_sort(tensors, [](const auto& a, const auto& b) { return a.second > b.second; });
  std::string dominant;
  for (std::size_t i = 0; i < std::min<std::size_t>(tensors.size(), 3); ++i) {
    if (tensors[i].second < tensors[0].second / 100) break;
    dominant += text(i == 0 ? " Most of it is in " : ", ", tensors[i].first, " (", tensors[i].second, ")");
  }
  const char* part = clip.norm > info(clip.dtype).max ? "which overflows" : "and computing it overflows";
  return {
      "FF0601",
      text("The gradients' true norm is ", clip.norm, ", ", part, " (", limit_of(clip.dtype), "), so the clip ",
           clip.zeroed ? "set every gradient to 0." : "failed to limit them.", dominant, dominant.empty() ? "" : "."),
      "Use firstfault.clip_grad_norm_, whose norm cannot overflow, and find out why the gradients are so large."};
}

Explanation explain_frozen(const FrozenParameter& frozen) {
  const double gradient = std::abs(frozen.largest_gradient);
  std::string cause = text("The optimizer's ", frozen.state, " for ", frozen.parameter,
                           " is no longer finite, so the entries that it affects have stopped learning.");
  if (gradient * gradient > info(frozen.dtype).max) {
    cause += text(" The gradient reached ", gradient, ", and its square overflows: ", limit_of(frozen.dtype), ".");
  } else if (gradient > 0) {
    cause += text(" The largest gradient is now ", gradient, ", and ", limit_of(frozen.dtype), ".");
  }
  return {"FF0602", cause,
          text("Clip the gradients before the step with firstfault.clip_grad_norm_, ",
               is_narrow(frozen.dtype) ? "or keep the parameter in float32" : "or scale the inputs and the loss down",
               ". The state does not recover: reset it, or resume from an earlier checkpoint.")};
}

Explanation explain_skipping(std::int64_t count, double scale, const std::optional<Explanation>& gradient) {
  const std::string cause = text("GradScaler has skipped ", counted(count, "step"), " in a row and its scale is now ",
                                 scale, ", so the model is not learning.");
  if (!gradient) {
    return {"FF0605", cause, "Run a few steps in float32 without the scaler, to find the gradient that is not finite."};
  }
  return {"FF0605", text(cause, " The gradient behind it (", gradient->code, "): ", gradient->cause), gradient->fix};
}

}  // namespace firstfault
