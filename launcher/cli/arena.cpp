// `sgang submit KIND`, and the same for validate, render and convert. These read their own
// arguments, which are Arena's.

#include "launcher/import/arena/arena.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/cli/job_files.h"
#include "launcher/cli/table.h"

namespace sgang::cli {
namespace {

std::vector<import::ArenaFlag> own_arena_flags(const std::string& verb) {
  std::vector<import::ArenaFlag> flags{
      {"manifest", "A file with the volumes and claims that --data names; also -f"},
      {"set", "Override a key of the job, as in slurm.partition=gpu"},
      {"help", "Print this", true}};
  if (verb == "render") flags.push_back({"json", "Also give the job", true});
  if (verb != "submit") return flags;
  flags.insert(flags.begin(), {{"wait", "Show the log, and exit with the job's status", true},
                               {"dry-run", "Print the job file, and submit nothing", true}});
  return flags;
}

void print_arena_help(const std::string& verb) {
  fmt::print("Take a job from Arena's flags\nUsage: sgang {} KIND OPTIONS \"COMMAND\"\n\n", verb);
  fmt::print("Kinds: {}\n\nOptions:\n", join(import::arena_kinds(), ", "));
  Table table;
  for (const auto& flags : {import::arena_flags(), own_arena_flags(verb)}) {
    for (const auto& flag : flags) {
      table.push_back({fmt::format("  --{}", flag.name), std::string(flag.help)});
    }
  }
  print_table(table);
  fmt::print("\nOlder spellings such as --syncMode work too. Arena's other flags get a warning.\n");
}

// Where the first word from `at` on is that is no flag or value. Arena takes some flags anywhere.
size_t next_operand(const std::vector<std::string>& words, size_t at) {
  for (; at < words.size() && words[at].starts_with('-'); ++at) {
    if (spec::is_one_of("--set -f --manifest -n --namespace --loglevel --config", words[at])) ++at;
  }
  return at;
}

}  // namespace

bool is_arena_line(const std::vector<std::string>& arguments) {
  const size_t verb = next_operand(arguments, 0);
  const size_t kind = next_operand(arguments, verb + 1);
  std::error_code ignored;
  if (kind >= arguments.size() ||
      !spec::is_one_of("submit validate render convert", arguments[verb]) ||
      fs::is_regular_file(arguments[kind], ignored)) {
    return false;
  }
  // A kind that is mistyped is still followed by Arena's flags.
  return !import::arena_kind(arguments[kind]).empty() ||
         (arguments[kind].find_first_of("./") == std::string::npos &&
          std::ranges::any_of(arguments, [](auto& one) { return one.starts_with("--name"); }));
}

void hide_password(char* word) {
  const std::string_view text(word);
  const auto hide = [&](std::string_view before, size_t end) {
    const size_t start = text.find(before);
    if (start < end && end <= text.size()) std::fill(word + start + before.size(), word + end, 'x');
  };
  hide("_PASSWORD=", text.size());
  for (const char* name : {"SYNC_USERNAME=", "GITSYNC_CREDENTIAL=", "APP_PRIVATE_KEY="}) {
    hide(name, text.size());
  }
  hide(".value=", text.size());
  hide("value:", text.size());
  hide("://", text.rfind('@'));
}

int arena(std::vector<std::string> arguments) {
  const auto place = arguments.begin() + static_cast<std::ptrdiff_t>(next_operand(arguments, 0));
  const std::string verb = std::move(*place);
  arguments.erase(place);
  import::ArenaLine line(arguments, own_arena_flags(verb));
  if (line.is_on("help")) {
    print_arena_help(verb);
    return 0;
  }
  JobArguments job;
  for (const auto& file : line.take_all("manifest")) job.files.push_back(file.text());
  for (const auto& change : line.take_all("set")) job.overrides.push_back(change.text());
  const bool wait = line.is_on("wait");
  const bool json = line.is_on("json");
  const bool only_print = line.is_on("dry-run") || verb == "convert";

  import::Warnings warnings;
  job.translated = import::translate_arena(line, fs::current_path(), warnings);
  for (const std::string& warning : warnings.take()) log_line(warning);
  if (only_print) return convert(job);
  if (verb == "submit") return submit(job, wait);
  return verb == "render" ? render(job, json) : validate(job);
}

}  // namespace sgang::cli
