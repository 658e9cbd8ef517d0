// `sgang train`. It reads its own arguments, which are ElasticDL's.

#include <algorithm>

#include "base/text.h"
#include "launcher/cli/job_files.h"
#include "launcher/cli/table.h"
#include "launcher/import/elasticdl/elasticdl.h"
#include "launcher/jobfile/shell_expansion.h"

namespace sgang::cli {
namespace {

const std::vector<import::ElasticFlag>& own_train_flags() {
  static const std::vector<import::ElasticFlag> flags{
      {"--wait", "Show the log, and exit with the job's status", true},
      {"--dry-run", "Print the job file, and submit nothing", true},
      {"--set", "Override a key of the job, as in slurm.partition=gpu"},
      {"--resume", "Continue from the checkpoint although settings changed", true},
      {"--fresh", "Move old checkpoints aside and start again", true},
      {"--help", "Print this", true}};
  return flags;
}

void print_train_help() {
  fmt::print("Submit a job from ElasticDL's flags\nUsage: sgang train OPTIONS\n\nOptions:\n");
  Table table;
  for (const auto* flags : {&import::elasticdl_flags(), &own_train_flags()}) {
    for (const auto& flag : *flags) {
      table.push_back({fmt::format("  {}", flag.name), std::string(flag.help)});
    }
  }
  print_table(table);
  fmt::print(
      "\nFlags for Keras code are refused. ElasticDL's others change nothing, and get a "
      "warning.\n");
}

struct TrainArguments {
  std::map<std::string, std::string> flags;
  std::vector<std::string> switches;  // sgang's own
  std::vector<std::string> overrides;

  bool has(std::string_view name) const { return std::ranges::count(switches, name) > 0; }
};

// Where a line has been pasted without its line breaks, each "\" leaves a blank on the next word.
std::vector<std::string> without_continuations(std::vector<std::string> words) {
  std::erase_if(words, [](const std::string& word) { return !word.empty() && trim(word).empty(); });
  for (std::string& word : words) {
    if (trim(word).starts_with("--")) word = trim(word);
    if (word == "-h") word = "--help";
  }
  return words;
}

TrainArguments read_train_arguments(const std::vector<std::string>& typed) {
  std::vector<std::string> names = import::idle_elasticdl_flags();
  for (const auto& flag : import::elasticdl_flags()) names.emplace_back(flag.name);
  for (const auto& flag : own_train_flags()) names.emplace_back(flag.name);

  const std::vector<std::string> words = without_continuations(typed);
  TrainArguments arguments;
  for (size_t at = 0; at < words.size(); ++at) {
    const size_t equals = words[at].find('=');
    const std::string word = words[at].substr(0, equals);
    const auto name = std::ranges::find_if(names, [&](const std::string& known) {
      return join(split(known, '_'), "-") == join(split(word, '_'), "-");
    });
    if (name == names.end()) {
      const auto meant = nearest(word, names);
      throw InputError("sgang train has no flag {}; {}", quote(word),
                       meant ? "did you mean " + *meant + "?" : "see `sgang train --help`");
    }
    std::optional<std::string> value;
    if (equals != std::string::npos) value = words[at].substr(equals + 1);
    if (*name != "--set" &&
        std::ranges::count(own_train_flags(), *name, &import::ElasticFlag::name)) {
      if (value) throw InputError("{} takes no value", *name);
      arguments.switches.push_back(*name);
      continue;
    }
    if (!value && at + 1 < words.size() && !words[at + 1].starts_with("--")) value = words[++at];
    const bool needs_value =
        *name == "--set" || std::ranges::any_of(import::elasticdl_flags(), [&](const auto& flag) {
          return flag.name == *name && !flag.is_switch;
        });
    if (!value && needs_value) throw InputError("{} needs a value", *name);
    if (*name == "--set") {
      arguments.overrides.push_back(value.value_or(""));
    } else {
      arguments.flags[*name] = value.value_or("true");
    }
  }
  return arguments;
}

}  // namespace

int train(const std::vector<std::string>& words) {
  TrainArguments arguments = read_train_arguments(words);
  if (words.empty() || arguments.has("--help")) {
    print_train_help();
    return 0;
  }
  const JobArguments options{.resume = arguments.has("--resume"),
                             .fresh = arguments.has("--fresh")};
  if (options.resume && options.fresh) throw InputError("--fresh excludes --resume");
  const auto target = arguments.flags.extract("--yaml");
  const import::ElasticJob job = import::translate_elasticdl(arguments.flags, fs::current_path());
  for (const std::string& warning : job.warnings) log_line(warning);

  yaml::Node root{.kind = yaml::Node::Kind::map,
                  .location = {std::make_shared<const std::string>("sgang train")}};
  spec::apply_flags(root, job.keys);
  spec::keep_literal(root, fs::current_path());
  spec::apply_overrides(root, arguments.overrides);
  const std::string text = yaml::write(root);
  const spec::JobFile file =
      spec::job_from_tree(std::move(root), fs::current_path(), read_options(options));
  for (const std::string& warning : file.warnings) log_line(warning);

  if (arguments.has("--dry-run")) {
    fmt::print("{}", text);
  } else if (target && !target.mapped().empty()) {
    replace_file(target.mapped(), text, Durability::cached);
    fmt::print("wrote {}\n", target.mapped());
  } else {
    return submit_jobs({file}, options, arguments.has("--wait"));
  }
  return 0;
}

}  // namespace sgang::cli
