#include "launcher/import/sbatch/job_text.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::import::sbatch {
namespace {

bool has_block(const Node& node) {
  // A block's first line sets its indentation.
  const bool is_block = node.text.ends_with('\n') && !node.text.ends_with("\n\n") &&
                        node.text.find_first_of(" \t\n") != 0;
  return is_block ||
         (node.kind == Node::Kind::map && std::ranges::any_of(node.children, has_block));
}

void add_lines(std::string& text, std::string_view lines, const std::string& indent) {
  for (const std::string& line : split(lines.substr(0, lines.size() - 1), '\n')) {
    text += line.empty() ? "\n" : indent + line + "\n";
  }
}

void add_entry(std::string& text, const Node& entry, const std::string& indent) {
  if (!has_block(entry) || !spec::is_plain_word(entry.key)) {
    return add_lines(text, yaml::write({.kind = Node::Kind::map, .children = {entry}}), indent);
  }
  text += indent + entry.key + (entry.kind == Node::Kind::map ? ":\n" : ": |\n");
  if (entry.kind != Node::Kind::map) add_lines(text, entry.text, indent + "  ");
  for (const Node& child : entry.children) add_entry(text, child, indent + "  ");
}

}  // namespace

std::string job_text(Node job) {
  const Words order = split(
      "name slurm roles gpu_request framework launch workdir modules secrets setup env node_setup "
      "srun command teardown teardown_timeout restart",
      ' ');
  std::ranges::sort(job.children, {}, [&](const Node& entry) {
    return std::pair(std::ranges::find(order, entry.key), entry.key);
  });
  std::string text;
  for (const Node& entry : job.children) {
    if (entry.key == "restart" && entry.find("policy") != nullptr) {
      text += "# The script was not started again after a failure. Without `policy`, the job is.\n";
    }
    add_entry(text, entry, "");
  }
  return text;
}

std::string notes_as_comments(const std::vector<Note>& notes, const Script& script) {
  std::string text;
  int shown = 0;  // the last line of the script that is in the text
  int last = 0;
  for (auto note = notes.begin(); note != notes.end(); ++note) {
    const int first = note->where.line;
    text +=
        fmt::format("# line {}: {}{}\n", first, note->placed ? "" : "NOT PLACED: ", note->cause);
    last = std::max(last, note->last_line);
    if (std::next(note) != notes.end() && std::next(note)->where.line == first) continue;
    for (int number = std::max(first, shown + 1); number <= last; ++number) {
      text += fmt::format("#     {}\n", script.line(number));
    }
    shown = last;
  }
  return text;
}

}  // namespace sgang::import::sbatch
