#pragma once

// A batch script's statements, and what the user is told about its lines.

#include "launcher/command/shell_script.h"
#include "launcher/import/tree.h"

namespace sgang::import::sbatch {

using spec::Pipeline;
using spec::ShellCommand;
using spec::ShellWord;

// A pipeline at the script's top level, or several that && and || join.
struct Statement {
  size_t offset = 0;
  size_t end = 0;  // past its here-documents
  std::vector<Pipeline> lines;

  // Null unless it is one simple command, in the foreground.
  const ShellCommand* only() const;
  std::string_view program() const { return only() != nullptr ? only()->program() : ""; }
  bool in_background() const { return lines.back().next == Pipeline::Next::background; }
  // Whether it calls any of these, at any depth.
  bool calls(std::string_view programs) const;
  // The NAME=VALUE words of one that only assigns, with or without `export`.
  std::vector<const ShellWord*> assignments() const;
  // Whether it defines one.
  bool is_function() const { return lines[0].commands[0].kind == ShellCommand::Kind::function; }
  // Whether it neither changes anything nor depends on the directory, as `echo` and `set -x`.
  bool is_inert() const;
};

struct Note {
  bool placed = true;  // if not, the job file lacks something that the script does
  Location where;
  int last_line = 0;
  std::string cause;
};

class Script {
 public:
  // Throws InputError if bash could not read it.
  Script(std::string text, const Location& file);

  const std::string& text() const { return text_; }
  std::string text(size_t offset, size_t end) const { return text_.substr(offset, end - offset); }
  std::string text(const Statement& statement) const {
    return text(statement.offset, statement.end);
  }
  std::string_view line(int number) const;
  int lines() const { return static_cast<int>(line_starts_.size()); }
  Location at(size_t offset) const;
  Location at_line(int number) const { return {file_.source, number, 1}; }
  const std::vector<Statement>& statements() const { return statements_; }

  // For what has been placed, but does not do quite what it did.
  void warn(const Location& where, std::string cause);
  void warn(const Statement& statement, std::string cause);
  void leave_out(const Location& where, std::string cause);
  void leave_out(const Statement& statement, std::string cause);
  // For a refusal by the job file's own checks. False if it names no line of this script.
  bool leave_out(const InputError& refusal);
  // In the order of their lines.
  std::vector<Note> notes() const;

 private:
  void add(Pipeline line);
  size_t end_of_document(const ShellWord& delimiter) const;

  std::string text_;
  Location file_;
  std::vector<size_t> line_starts_{0};
  std::vector<Statement> statements_;
  std::vector<Note> notes_;
};

// The variable that a NAME=VALUE or NAME+=VALUE word sets, or empty.
std::string assigned_name(const ShellWord& word);

}  // namespace sgang::import::sbatch
