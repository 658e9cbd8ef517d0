// The SPANK plugin links no parser. It runs these as the user, and reads their standard output.

#include <algorithm>

#include "base/text.h"
#include "comm/protocol/variables.h"
#include "launcher/cli/continuing.h"
#include "launcher/cli/job_files.h"
#include "launcher/cli/site_settings.h"
#include "launcher/cli/unsupervised.h"
#include "launcher/command/srun_arguments.h"
#include "launcher/plan/request.h"
#include "launcher/plan/task.h"
#include "launcher/rank/task.h"
#include "launcher/supervisor/rendezvous.h"

namespace sgang::cli {
namespace {

// It travels in an environment variable, which Linux limits to 128 KiB.
constexpr size_t largest_job = size_t{64} << 10;

spec::JobSpec passed_job() {
  const auto text = get_env(protocol::variables::job);
  if (!text)
    throw InputError("--sgang-job was given, but {} has been lost", protocol::variables::job);
  return spec::decode_submission(*text).job;
}

std::optional<std::string> read_script(const std::string& path) {
  std::error_code ignored;
  if (!fs::is_regular_file(path, ignored) || ::access(path.c_str(), R_OK) != 0) return std::nullopt;
  return read_file(path, size_t{1} << 20);
}

// What follows srun's options. Of several programs, the last.
std::vector<std::string> step_command(const std::vector<std::string>& srun) {
  const auto colon = std::find(srun.rbegin(), srun.rend(), ":");
  size_t at = std::max<size_t>(1, static_cast<size_t>(srun.rend() - colon));
  spec::read_srun_arguments(srun, at, {"sgang-job", "sgang-framework"});
  if (at < srun.size() && srun[at] == "--") ++at;
  return {srun.begin() + static_cast<std::ptrdiff_t>(std::min(at, srun.size())), srun.end()};
}

}  // namespace

int plugin_check(const std::string& file, bool allocates, const std::vector<std::string>& command) {
  const spec::JobFile read = read_one_job({.files = {file}});
  const plan::Request request = plan::read_request(command, read_script);
  if (const auto unmet = unmet_in_step(read, request)) {
    read.where(unmet->key)
        .refuse("--sgang-job cannot give a job {}; use sgang run or sgang submit", unmet->what);
  }
  const plan::Shape shape = plan::requested_shape(request);
  allocates ? plan::require_room(read.job, shape) : plan::require_fit(read.job, shape);
  const std::string text = spec::encode_submission({job_for_steps(read)});
  if (text.size() > largest_job) {
    read.root.location.refuse("--sgang-job takes a job of up to {} KiB", largest_job >> 10);
  }
  fmt::print("{}", text);
  return 0;
}

int plugin_meet(const std::string& framework, int srun, const std::vector<std::string>& command) {
  const bool has_job = get_env(protocol::variables::job).has_value();
  spec::JobSpec job = has_job ? passed_job() : spec::JobSpec{};
  if (!framework.empty()) job.framework = checked_framework("--sgang-framework", framework);
  if (srun != 0 && has_job) start_step(job, step_command(command));
  if (srun != 0 && rank::needs_rendezvous(job.framework, has_job)) {
    job.ports = site_ports();
    fmt::print("{}", supervisor::open_rendezvous(job, srun));
  }
  return 0;
}

int plugin_task(const std::string& framework, const std::vector<std::string>& command) {
  const auto task = rank::prepare_task(
      {command, checked_framework("--sgang-framework", framework), true, ::getppid()});
  fmt::print("{}", plan::changes_between(process::current_environment(), task.value().environment));
  return 0;
}

}  // namespace sgang::cli
