// Describes a fault as a key and parameters. The words are in the catalogue, src/firstfault/_base/catalogue/messages.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

namespace firstfault {

struct Parameter;

// Names a catalogue entry, such as "rules.masked_row", and holds the values of its placeholders.
struct Message {
  std::string key;
  std::vector<Parameter> parameters;

  // Returns a copy with more parameters.
  [[nodiscard]] Message with(const std::vector<Parameter>& more) const;
};

// Holds the value of one placeholder. It is None in Python if it is empty.
struct ParameterValue
    : std::variant<std::monostate, bool, std::int64_t, double, std::string, Message, std::vector<ParameterValue>> {
  using variant::variant;
};

// Pairs a placeholder's name with its value.
struct Parameter {
  const char* name;
  ParameterValue value;
};

// Returns the value if the condition holds, and otherwise an empty one, which a template can test for.
ParameterValue when(bool condition, ParameterValue value);

// Writes a shape or a position as "[2, 5]".
std::string bracketed(std::span<const std::int64_t> sizes);

}  // namespace firstfault
