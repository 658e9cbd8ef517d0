#pragma once

// A container's variables, and the $(VAR) by which its other fields use them.

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace sgang::import {

// Text of which some parts are known only on the node.
class Phrase {
 public:
  Phrase() = default;
  explicit Phrase(std::string_view literal) { add(literal); }
  static Phrase variable(std::string name);

  void add(std::string_view literal);
  void add(const Phrase& other);
  size_t size() const;

  // As a value of `env`, or an item of a command list.
  std::string for_job() const;
  // As a part of a line for bash.
  std::string for_bash() const;

 private:
  struct Part {
    std::string text;
    bool is_variable = false;
  };
  std::vector<Part> parts_;
};

using Scope = std::map<std::string, Phrase>;

// As the kubelet does: $(VAR) is replaced if `scope` has it and stays otherwise, and $$ is $.
// Throws InputError for a result past the limit on a job's text.
Phrase substitute(std::string_view text, const Scope& scope);

}  // namespace sgang::import
