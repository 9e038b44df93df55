#include "firstfault/message.h"

namespace firstfault {

Message Message::with(const std::vector<Parameter>& more) const {
  Message copy = *this;
  copy.parameters.insert(copy.parameters.end(), more.begin(), more.end());
  return copy;
}

ParameterValue when(bool condition, ParameterValue value) { return condition ? std::move(value) : ParameterValue{}; }

std::string bracketed(std::span<const std::int64_t> sizes) {
  std::string out = "[";
  for (const std::int64_t size : sizes) out += (out.size() > 1 ? ", " : "") + std::to_string(size);
  return out + "]";
}

}  // namespace firstfault
