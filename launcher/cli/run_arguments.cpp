#include "launcher/cli/run_arguments.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/cli/job_files.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/slurm/client.h"

namespace sgang::cli {
namespace {

using Words = std::vector<std::string>;

bool names_job_file(const std::string& word) {
  const std::string extension = lower(fs::path(word).extension().native());
  if (extension == ".yaml" || extension == ".yml" || extension == ".json") return true;
  if (word == "/dev/stdin" || word.starts_with("/dev/fd/")) return true;
  std::error_code ignored;
  return extension != ".py" && extension != ".sh" && fs::is_regular_file(word, ignored) &&
         ::access(word.c_str(), X_OK) != 0 && !process::find_program(fs::path(word).filename());
}

spec::SlurmOptions options_from(const Words& words, size_t& at) {
  Words valued{"set", "framework", "sgang-framework", "sgang-job"};
  const size_t start = at;
  spec::SlurmOptions options = spec::read_srun_arguments(words, at, valued);
  // Only srun knows whether an option of the site's plugins takes the next word.
  const bool doubtful = std::ranges::any_of(options, [](const spec::SlurmOption& option) {
    return !option.value && !spec::is_srun_option(option.name) && option.name != "resume" &&
           option.name != "fresh";
  });
  if (!doubtful) return options;
  for (std::string& name : slurm::srun_options_with_values()) {
    if (!spec::is_srun_option(name)) valued.push_back(std::move(name));
  }
  return spec::read_srun_arguments(words, at = start, valued);
}

void take_options(const Words& words, size_t& at, RunArguments& run) {
  for (spec::SlurmOption& option : options_from(words, at)) {
    const std::string value = option.value.value_or("");
    if (option.name == "set") {
      run.job.overrides.push_back(value);
    } else if (option.name == "framework" || option.name == "sgang-framework") {
      run.framework.reset();
      if (!value.empty()) {
        run.framework =
            value == "none" ? spec::Framework::none : checked_framework("--" + option.name, value);
      }
    } else if (option.name == "sgang-job") {
      run.plugin_job = value;
    } else if (option.name == "resume" || option.name == "fresh") {
      (option.name == "resume" ? run.job.resume : run.job.fresh) = true;
    } else if (option.name == "help" || option.name == "usage") {
      run.help = true;
    } else {
      run.components.back().options.push_back(std::move(option));
    }
  }
}

}  // namespace

RunArguments read_run_arguments(const Words& words) {
  RunArguments run{.components = {{}}};
  size_t at = 0;
  take_options(words, at, run);
  const bool lists_programs = spec::find_option(run.components[0].options, "multi-prog") != nullptr;
  if (at < words.size() && !lists_programs && names_job_file(words[at])) {
    run.job.files = {words[at++]};
    take_options(words, at, run);
    if (at < words.size() && words[at] != "--") {
      throw InputError("sgang run takes one job file, and {} follows it", quote(words[at]));
    }
  }
  while (at < words.size()) {
    Words& command = run.components.back().command;
    if (words[at] == "--" && command.empty()) {
      command.assign(words.begin() + static_cast<std::ptrdiff_t>(at) + 1, words.end());
      break;
    }
    if (words[at++] == ":") {
      run.components.emplace_back();
      take_options(words, at, run);
    } else {
      command.push_back(words[at - 1]);
    }
  }
  if (run.job.resume && run.job.fresh) throw InputError("--fresh excludes --resume");
  return run;
}

}  // namespace sgang::cli
