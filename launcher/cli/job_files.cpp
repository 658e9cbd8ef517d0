#include "launcher/cli/job_files.h"

#include "base/json.h"
#include "base/text.h"
#include "launcher/cli/resources.h"
#include "launcher/cli/site_files.h"
#include "launcher/import/documents.h"
#include "launcher/import/sbatch/sbatch.h"
#include "launcher/jobfile/canonical.h"
#include "launcher/jobfile/reference.h"
#include "launcher/plan/plan.h"
#include "launcher/store/record.h"

namespace sgang::cli {
namespace {

struct ReadJobs {
  std::vector<spec::JobFile> files;
  std::vector<yaml::Node> trees;  // of each, before the site has added to it
};

// `only` is the content of the one file, if that has been read already.
ReadJobs read_jobs(const JobArguments& arguments,
                   const std::optional<spec::SourceFile>& only = {}) {
  spec::ReadOptions options = read_options(arguments);
  options.overrides.clear();
  import::Documents documents;
  import::Warnings warnings;
  if (arguments.translated) documents.add_job({*arguments.translated, fs::current_path(), true});
  for (const std::string& path : arguments.files) documents.add_file(path, only);
  const std::vector<import::Draft> drafts = documents.jobs(arguments.overrides, warnings);
  for (const std::string& warning : warnings.take()) log_line(warning);
  ReadJobs read;
  std::vector<std::string> errors;
  for (const import::Draft& draft : drafts) {
    try {
      if (!draft.error.empty()) throw InputError("{}", draft.error);
      read.files.push_back(spec::job_from_tree(draft.tree, draft.directory, options));
      read.files.back().translated = draft.translated;
      read.trees.push_back(draft.tree);
      for (const std::string& warning : read.files.back().warnings) log_line(warning);
    } catch (const InputError& error) {
      // A mistake in --set is the same for every file.
      if (std::ranges::count(errors, error.what()) == 0) errors.emplace_back(error.what());
    }
  }
  if (!errors.empty()) throw InputError("{}", join(errors, "\n"));
  return read;
}

ReadJobs require_jobs(const JobArguments& arguments,
                      const std::optional<spec::SourceFile>& only = {}) {
  ReadJobs read = read_jobs(arguments, only);
  if (!read.files.empty()) return read;
  throw InputError(
      "{}: there is no job here; sgang keeps no volumes or secrets, so name the job's file too",
      join(arguments.files, ", "));
}

int convert_script(const JobArguments& arguments, const spec::SourceFile& source) {
  const std::string& path = arguments.files[0];
  // sbatch starts a script where it is run, wherever the script is.
  const import::ConvertedScript job =
      import::convert_batch_script(source.text, path, fs::current_path(), read_options(arguments));
  fmt::print("{}", job.text);
  for (const std::string& message : job.messages) log_line(message);
  if (job.left_out == 0) return 0;
  log_line(
      fmt::format("{}: the job file is not yet the script's job; see each NOT PLACED in it", path));
  return exit_failure;
}

}  // namespace

spec::ReadOptions read_options(const JobArguments& arguments) {
  return {arguments.overrides, store::home() / "checkpoints", arguments.flags, site(),
          process::current_environment()};
}

std::vector<spec::JobFile> read_job_files(const JobArguments& arguments) {
  return require_jobs(arguments).files;
}

spec::JobFile read_one_job(const JobArguments& arguments) {
  std::vector<spec::JobFile> files = read_job_files(arguments);
  if (files.size() > 1) files[1].root.location.refuse("this is a second job; use sgang submit");
  return std::move(files[0]);
}

spec::Framework checked_framework(const std::string& option, const std::string& name) {
  const std::string word = lower(name);
  if (const auto framework = find_enum<spec::Framework>(word)) return *framework;
  throw InputError("{} cannot be {}; {}", option, quote(name),
                   suggest(word, enum_names<spec::Framework>()));
}

int validate(const JobArguments& arguments) {
  const ReadJobs read = read_jobs(arguments);
  for (const spec::JobFile& file : read.files) warn_of_resources(file);
  if (arguments.translated) fmt::print("{}: valid\n", read.files[0].job.name);
  for (const std::string& path : arguments.files) fmt::print("{}: valid\n", path);
  return 0;
}

int convert(const JobArguments& arguments) {
  std::optional<spec::SourceFile> only;
  if (arguments.files.size() == 1 && !arguments.translated) {
    only = spec::read_source(arguments.files[0]);
    if (import::is_batch_script(only->text, arguments.files[0])) {
      return convert_script(arguments, *only);
    }
  }
  auto [files, trees] = require_jobs(arguments, only);
  if (files.size() > 1)
    files[1].root.location.refuse("this is a second job; convert one at a time");
  // Only its reader knows every place where a job file may have a password.
  if (!files[0].translated) trees[0] = yaml::parse(spec::canonical_job(files[0].job), "");
  if (const auto variables = import::remove_secret_values(trees[0]); !variables.empty()) {
    log_line("warning: the file holds no secret; before you submit it, export " +
             join(variables, ", "));
  }
  fmt::print("{}", yaml::write(trees[0]));
  return 0;
}

int render(const JobArguments& arguments, bool json) {
  for (const spec::JobFile& file : read_job_files(arguments)) {
    warn_of_resources(file);
    const std::string script =
        plan::batch_script({.job = file.job, .resume = arguments.resume, .fresh = arguments.fresh},
                           process::sgang_program());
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
