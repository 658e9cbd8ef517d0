// The SPANK plugin links no parser. It runs these as the user, and reads their standard output.

#include "base/text.h"
#include "launcher/cli/job_files.h"
#include "launcher/plan/request.h"
#include "launcher/plan/task.h"

namespace sgang::cli {
namespace {

// It travels in an environment variable, which Linux limits to 128 KiB.
constexpr size_t largest_job = size_t{64} << 10;

spec::JobSpec passed_job() {
  const auto text = get_env(plugin_job_variable);
  if (!text) throw InputError("--sgang-job was given, but {} has been lost", plugin_job_variable);
  return spec::decode_submission(*text).job;
}

std::optional<std::string> read_script(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored) || ::access(path.c_str(), R_OK) != 0) return std::nullopt;
  return read_file(path, size_t{1} << 20);
}

}  // namespace

int plugin_check(const std::string& file, bool allocates, const std::vector<std::string>& command) {
  const spec::JobFile read = read_job_files({.files = {file}}).front();
  const plan::Shape shape = plan::requested_shape(command, read_script);
  allocates ? plan::require_room(read.job, shape) : plan::require_fit(read.job, shape);
  const std::string text = spec::encode_submission({read.job});
  if (text.size() > largest_job) {
    read.root.location.refuse("--sgang-job takes a job of up to {} KiB", largest_job >> 10);
  }
  fmt::print("{}", text);
  return 0;
}

int plugin_fit(int tasks, int nodes) {
  plan::require_fit(passed_job(), {.tasks = tasks, .nodes = nodes});
  return 0;
}

// NAME=VALUE to set, or NAME to unset, each ending with a NUL.
int plugin_task() {
  const spec::JobSpec job = passed_job();
  const process::Environment before = process::current_environment();
  const plan::Place place = plan::Place::from_slurm(before);
  plan::require_fit(job, {place.size, place.nodes, place.local_size,
                          to_number<int>(get_env("SLURM_CPUS_PER_TASK").value_or(""))});
  const process::Environment after = plan::task_environment(job, place, before);
  for (const auto& [name, value] : after) {
    if (const auto old = before.find(name); old == before.end() || old->second != value) {
      fmt::print("{}={}{}", name, value, '\0');
    }
  }
  for (const auto& [name, value] : before) {
    if (!after.contains(name)) fmt::print("{}{}", name, '\0');
  }
  return 0;
}

}  // namespace sgang::cli
