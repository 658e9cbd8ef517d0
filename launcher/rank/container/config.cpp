#include "launcher/rank/container/config.h"

#include "base/error.h"
#include "base/json.h"
#include "launcher/host/hook.h"
#include "launcher/host/scratch.h"
#include "launcher/host/stage.h"
#include "launcher/job/secrets.h"
#include "launcher/rank/container/image_variables.h"

namespace sgang::host {
SGANG_JSON_FIELDS(Mount, source, target, read_only)
SGANG_JSON_FIELDS(Runtime, kind, program)
}  // namespace sgang::host

namespace sgang::rank {

SGANG_JSON_FIELDS(ContainerConfig, runtime, image, runtime_args, layer, mounts, code, shared,
                  directory, own_workdir, entry_point, engine, gpus, sgang, scratch, python_package,
                  forced, host_values)

namespace {

constexpr std::array gpu_lists{"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES",
                               "HIP_VISIBLE_DEVICES"};

std::vector<std::string> shared_with_container(const spec::JobSpec& job,
                                               const ContainerConfig& config,
                                               const process::Environment& environment) {
  std::vector<std::string> paths{job.directory, job.snapshot, config.scratch,
                                 spec::value_of(environment, "SGANG_CHECKPOINT_DIR"),
                                 spec::value_of(environment, "PMIX_SERVER_TMPDIR")};
  paths.push_back(config.directory);
  if (job.framework != spec::Framework::none) {
    make_directories(host::cache_directory());
    paths.push_back(host::cache_directory());
  }
  if (job.train) {
    engine::TrainConfig train = *job.train;
    for (const std::string* path : spec::paths_in(train)) {
      const fs::path resolved = plan::resolve_path(job, *path, environment);
      // A file of images has its labels beside it.
      paths.push_back(fs::is_directory(resolved) ? resolved : resolved.parent_path());
    }
  }
  return paths;
}

void describe_container(const spec::JobSpec& job, const spec::Role& role,
                        const process::Environment& inherited,
                        const process::Environment& environment, ContainerConfig& config) {
  const spec::Image& image = job.image_of(role);
  config.image = host::image_path(job, image, config.runtime, inherited);
  for (const std::string& word : image.args) {
    config.runtime_args.push_back(spec::expand(word, environment));
  }
  const bool workdir_given = job.workdir_of(role) != spec::escape_variables(job.directory) ||
                             (job.code && job.code->mount.empty());
  config.own_workdir = (image.own_workdir || config.entry_point) && !workdir_given;
  config.shared = shared_with_container(job, config, environment);
  for (const auto& [name, value] : environment) {
    const auto old = inherited.find(name);
    if (old == inherited.end() || old->second != value) config.forced.push_back(name);
  }
  for (const auto& [name, value] : job.env_of(role)) config.forced.push_back(name);
  for (const auto& [name, secret] : job.secrets_of(role)) config.forced.push_back(name);
  for (const char* name : gpu_lists) {
    if (!environment.contains(name)) continue;
    config.forced.emplace_back(name);
    // Slurm also gives GPUs that no role has asked for, as by a partition's default.
    const std::string& devices = environment.at(name);
    config.gpus |= !devices.empty() && devices != "-1" && devices != "NoDevFiles";
  }
  for (const char* name : search_paths) config.host_values[name] = spec::value_of(inherited, name);
  if (!job.train) config.python_package = process::prefix() / "share/sgang/python";
}

}  // namespace

std::string encode_container(const ContainerConfig& config) { return dump_json(config); }
ContainerConfig decode_container(std::string_view text) {
  return parse_json(text).get<ContainerConfig>();
}

bool wrap_in_container(const spec::JobSpec& job, const plan::Replica& replica,
                       const process::Environment& inherited, process::Command& command) {
  const spec::Role& role = *replica.role;
  process::Environment& environment = command.environment;
  ContainerConfig config{
      .runtime = host::choose_runtime(job.image_of(role), inherited),
      .directory = command.directory,
      .entry_point = !job.train && job.command_of(role).empty(),
      .engine = job.train.has_value(),
      .gpus = role.gpus.count > 0,
      .sgang = {process::sgang_program()},
      .scratch = fs::path(spec::value_of(inherited, "SGANG_TMPDIR")).parent_path()};
  process::Environment with_secrets = environment;
  with_secrets[spec::secrets_variable] = spec::value_of(inherited, spec::secrets_variable);
  config.mounts =
      host::rank_mounts(job, role, fs::path(config.scratch) / replica.name(), with_secrets);
  if (job.code && !job.code->mount.empty()) {
    config.code = {job.snapshot, spec::expand(job.code->mount, environment)};
  }
  if (config.runtime.kind != host::Runtime::Kind::host) {
    describe_container(job, role, inherited, environment, config);
    if (job.image_of(role).writable)
      config.layer = fs::path(config.scratch) / replica.name() / "layer";
  } else {
    host::require_command_for_host(job, role);
    if (config.mounts.empty() && config.code.source.empty()) return false;
  }
  environment[container_variable] = encode_container(config);
  command.arguments.insert(command.arguments.begin(), {process::sgang_program(), "enter"});
  command.directory = host::hook_directory(job, environment);
  return true;
}

}  // namespace sgang::rank
