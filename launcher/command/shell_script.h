#pragma once

// Enough of bash's grammar to see which programs a script starts, and what becomes of their status.

#include <functional>
#include <optional>

#include "launcher/command/shell_words.h"

namespace sgang::spec {

struct Pipeline;

struct Redirection {
  std::string how;  // such as ">>"
  ShellWord target;
};

struct ShellCommand {
  // A `compound` is braces, an `if`, a `case` or a loop.
  enum class Kind : uint8_t { simple, compound, subshell, function };

  Kind kind = Kind::simple;
  size_t offset = 0;
  size_t end = 0;
  // What stands before the program: assignments, and the likes of `exec`, `env` and `nohup`.
  std::vector<ShellWord> prefix;
  // Of a simple command, the program and its arguments. Else a function's name, or the head of a
  // `for` or a `case`.
  std::vector<ShellWord> words;
  std::vector<Redirection> redirections;
  std::vector<Pipeline> body;  // every list inside it, one after the other

  // Without its directory. Empty unless it is a simple command that has one.
  std::string_view program() const;
  std::vector<std::string> texts() const;
  // Whether any of `words` is in a list that spaces divide.
  bool has_word(std::string_view names) const;
};

struct Pipeline {
  enum class Next : uint8_t { sequence, on_success, on_failure, background };

  std::vector<ShellCommand> commands;  // at least one
  bool tested = false;                 // in the condition of an `if` or a loop, or after "!"
  Next next = Next::sequence;          // ";", "&&", "||" or "&"
  size_t separator_end = 0;            // past a "&"

  size_t offset() const { return commands.front().offset; }
  size_t end() const { return commands.back().end; }
};

struct ShellScript {
  std::vector<Pipeline> body;
  bool understood = true;  // if not, `body` still has the commands that could be made out
};
ShellScript parse_script(std::string_view script);

// In the order written, with the pipeline that it is in. Not those in a command substitution.
void for_each_command(const std::vector<Pipeline>& body,
                      const std::function<void(const ShellCommand&, const Pipeline&)>& visit);

// For two that follow each other in a body: whether `next` begins another branch of an `if` or a
// `case`.
bool starts_branch(std::string_view script, const Pipeline& before, const Pipeline& next);

struct SimpleCommand {
  size_t offset = 0;  // of the program's name
  std::vector<std::string> words;
};
std::vector<SimpleCommand> simple_commands(std::string_view script);

bool is_builtin(std::string_view program);

// The places of `sh` and SCRIPT in a command such as `env A=1 sh -ec SCRIPT`.
struct ShellCall {
  size_t shell = 0;
  size_t script = 0;
};
std::optional<ShellCall> find_shell_call(const std::vector<std::string>& words);

}  // namespace sgang::spec
