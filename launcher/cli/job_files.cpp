#include "launcher/cli/job_files.h"

#include "base/json.h"
#include "base/text.h"
#include "launcher/plan/plan.h"
#include "launcher/spec/reference.h"
#include "launcher/spec/slips.h"
#include "launcher/store/record.h"

namespace sgang::cli {

spec::ReadOptions read_options(const JobArguments& arguments) {
  return {arguments.overrides, store::home() / "checkpoints", arguments.flags, store::site(),
          process::current_environment()};
}

std::vector<spec::JobFile> read_job_files(const JobArguments& arguments) {
  const spec::ReadOptions options = read_options(arguments);
  std::vector<spec::JobFile> files;
  std::vector<std::string> errors;
  for (const std::string& path : arguments.files) {
    try {
      if (path.ends_with(".sbatch") || path.ends_with(".slurm")) {
        throw InputError("{}: this takes a job file; give a batch script to sbatch", path);
      }
      files.push_back(spec::read_job_file(path, options));
      for (const std::string& warning : spec::find_slips(files.back())) log_line(warning);
    } catch (const InputError& error) {
      errors.emplace_back(error.what());
    }
  }
  if (!errors.empty()) throw InputError("{}", join(errors, "\n"));
  return files;
}

std::string checked_framework(const std::string& option, const std::string& name) {
  std::string word = lower(name);
  if (word.empty() || std::ranges::count(spec::framework_names(), word) > 0) return word;
  throw InputError("{} cannot be {}; {}", option, quote(name),
                   suggest(word, spec::framework_names()));
}

int validate(const JobArguments& arguments) {
  for (const spec::JobFile& file : read_job_files(arguments)) {
    fmt::print("{}: valid\n", *file.root.location.source);
  }
  return 0;
}

int render(const JobArguments& arguments, bool json) {
  for (const spec::JobFile& file : read_job_files(arguments)) {
    const std::string script = plan::batch_script({file.job}, process::sgang_program());
    if (json) {
      const Json both{{"job", parse_json(spec::canonical_job(file.job))}, {"script", script}};
      fmt::print("{}\n", dump_json(both, 2));
    } else {
      fmt::print("{}", script);
    }
  }
  return 0;
}

int keys(bool schema) {
  fmt::print("{}", schema ? spec::job_schema() + "\n" : spec::key_reference());
  return 0;
}

}  // namespace sgang::cli
