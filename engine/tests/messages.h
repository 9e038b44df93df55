// Lets a test look for parameters in a message. The Python tests check the words.
#pragma once

#include <sstream>

#include "firstfault/message.h"

namespace check {

// Writes a message as "key( name=value name=value )", with nested messages and lists in place.
struct MessageWriter {
  std::ostringstream out;

  void operator()(std::monostate) { out << "none"; }
  void operator()(const auto& value) { out << value; }
  void operator()(const std::vector<firstfault::ParameterValue>& values) {
    for (const auto& value : values) std::visit(*this, value);
  }
  void operator()(const firstfault::Message& message) {
    out << message.key << '(';
    for (const auto& [name, value] : message.parameters) {
      out << ' ' << name << '=';
      std::visit(*this, value);
    }
    out << " )";
  }
};

inline std::string written(const firstfault::Message& message) {
  MessageWriter writer;
  writer(message);
  return writer.out.str();
}

}  // namespace check
