#include "launcher/job/format_1.h"

#include <charconv>

#include "base/error.h"
#include "base/text.h"
#include "engine/config/config_json.h"

namespace sgang::spec {
namespace {

// Null if the map does not have the key.
const Json& at_key(const Json& map, const char* key) {
  static const Json absent;
  const auto found = map.find(key);
  return found == map.end() ? absent : *found;
}

// A key that is absent leaves the default.
template <typename T>
void take(const Json& map, const char* key, T& field) {
  if (const Json& value = at_key(map, key); !value.is_null()) value.get_to(field);
}

template <typename T>
T parsed(const Json& text, std::optional<T> (*parse)(std::string_view)) {
  if (const auto value = parse(text.get<std::string>())) return *value;
  throw Error("the stored job is malformed: {} is no time or amount", dump_json(text));
}

template <typename Time>
void take_time(const Json& map, const char* key, Time& field) {
  if (map.contains(key)) field = parsed(map.at(key), parse_duration);
}

// `true` stands for an option with no value, and "--" starts the name of a site's own option.
SlurmOptions old_options(const Json& map) {
  SlurmOptions options;
  for (const auto& [key, value] : map.items()) {
    SlurmOption& option = options.emplace_back(key.starts_with("--") ? key.substr(2) : key);
    if (!value.is_boolean()) option.value = value.get<std::string>();
  }
  return options;
}

Secret old_secret(const Json& map) {
  Secret secret;
  take(map, "env", secret.variable);
  take(map, "file", secret.file);
  return secret;
}

Login old_login(const Json& map) {
  return {old_secret(at_key(map, "username")), old_secret(at_key(map, "password"))};
}

Image old_image(const Json& json) {
  if (json.is_string()) return {.uri = json.get<std::string>()};
  Image image{.login = old_login(json)};
  take(json, "uri", image.uri);
  take(json, "runtime", image.runtime);
  take(json, "fallback", image.fallback);
  take(json, "args", image.args);
  take(json, "workdir", image.own_workdir);
  take(json, "writable", image.writable);
  return image;
}

VolumeFile old_file(const std::string& name, const Json& json) {
  if (json.is_string()) return {name, json.get<std::string>()};
  if (json.contains("hex")) return {name, bytes_from_hex(json.at("hex"))};
  return {name, "", old_secret(json)};
}

Volume old_volume(const Json& map) {
  Volume volume;
  for (const std::string& source : enum_names<Volume::Source>()) {
    if (map.contains(source)) volume.source = parse_enum<Volume::Source>(source);
  }
  take(map, "name", volume.name);
  take(map, "mount", volume.mount);
  take(map, "read_only", volume.read_only);
  take(map, "sub_path", volume.sub_path);
  take(map, "path", volume.path);
  take(map, "nfs", volume.nfs);
  take(map, "bucket", volume.bucket.path);
  take(map, "endpoint", volume.bucket.endpoint);
  take(map, "region", volume.bucket.region);
  take(map, "provider", volume.bucket.provider);
  volume.bucket.access_key = old_secret(at_key(map, "access_key"));
  volume.bucket.secret_key = old_secret(at_key(map, "secret_key"));
  const Json& files = at_key(map, "files");
  for (const auto& [name, file] : files.items()) volume.files.push_back(old_file(name, file));
  const std::string mode = map.value("mode", "0644");
  std::from_chars(mode.data(), mode.data() + mode.size(), volume.mode, 8);
  return volume;
}

Code old_code(const Json& map) {
  Code code{.login = old_login(map)};
  if (map.contains("git")) code.source = Code::Source::git;
  if (map.contains("rsync")) code.source = Code::Source::rsync;
  for (const char* key : {"path", "git", "rsync"}) take(map, key, code.from);
  take(map, "ref", code.ref);
  take(map, "mount", code.mount);
  take(map, "keep_name", code.keep_name);
  code.limit = parsed(map.at("max_size"), parse_memory);
  return code;
}

// The keys that both a job and a role have.
template <typename JobOrRole>
void take_shared_keys(const Json& map, JobOrRole& into) {
  into.slurm = old_options(at_key(map, "slurm"));
  if (at_key(map, "command").is_string()) {
    take(map, "command", into.command.script);
  } else {
    take(map, "command", into.command.arguments);
  }
  take(map, "args", into.args);
  take(map, "workdir", into.workdir);
  const Json& env = at_key(map, "env");
  for (const auto& [name, value] : env.items())
    value.get_to(into.env.emplace_back(name, "").second);
  const Json& secrets = at_key(map, "secrets");
  for (const auto& [name, value] : secrets.items())
    into.secrets.emplace_back(name, old_secret(value));
  into.image = old_image(at_key(map, "image"));
  for (const Json& volume : at_key(map, "volumes")) into.volumes.push_back(old_volume(volume));
}

Role old_role(const std::string& name, const Json& map) {
  Role role{.name = name};
  take_shared_keys(map, role);
  const Json& replicas = map.at("replicas");
  (replicas.is_object() ? replicas.at("min") : replicas).get_to(role.min_replicas);
  (replicas.is_object() ? replicas.at("max") : replicas).get_to(role.max_replicas);
  take(map, "nodes", role.nodes);
  take(map, "per_node", role.per_node);
  take(map, "cpus", role.cpus);
  take(map, "restart", role.restart);
  if (const Json& gpus = at_key(map, "gpus"); gpus.is_string()) {
    const auto typed = Gpus::parse(gpus.get<std::string>());
    if (!typed) throw Error("the stored job is malformed: {} are no GPUs", dump_json(gpus));
    role.gpus = *typed;
  } else {
    take(map, "gpus", role.gpus.count);
  }
  if (const Json& memory = at_key(map, "memory"); !memory.is_null()) {
    role.memory = memory == "all" ? Mebibytes{0} : parsed(memory, parse_memory);
  }
  return role;
}

Restart old_restart(const Json& map) {
  Restart restart;
  take(map, "policy", restart.policy);
  take(map, "max", restart.max);
  take(map, "requeue", restart.requeue);
  take(map, "signal", restart.signal);
  take(map, "requeue_on_exit", restart.requeue_on_exit);
  take_time(map, "grace", restart.grace);
  take_time(map, "silence", restart.silence);
  take_time(map, "stall", restart.stall);
  return restart;
}

engine::CheckpointConfig old_checkpoint(const Json& map) {
  engine::CheckpointConfig checkpoint;
  take(map, "dir", checkpoint.dir);
  take(map, "keep", checkpoint.keep);
  if (const Json& every = at_key(map, "every"); every.is_string()) {
    checkpoint.every_seconds = static_cast<uint64_t>(parsed(every, parse_duration).count());
  } else {
    take(map, "every", checkpoint.every_steps);
  }
  return checkpoint;
}

// Its keys are the names of TrainConfig's fields.
engine::TrainConfig old_train(const Json& map) {
  auto train = map.get<engine::TrainConfig>();
  train.bert.pretrained_dropout =
      !train.bert.pretrained.empty() && !at_key(map, "bert").contains("dropout");
  return train;
}

// What format 1 left to be worked out from other keys.
void derive_placement(const JobSpec& job, Role& role) {
  const bool gpus_by_node = role.gpus.count > 0 && (job.gpu_request == GpuRequest::gres ||
                                                    job.gpu_request == GpuRequest::gpus_per_node);
  if (role.per_node == 0 && gpus_by_node) {
    role.per_node = 1;
    role.nodes = role.max_replicas;
  }
  if (job.per_node) role.bundle = role.per_node;
}

}  // namespace

std::string bytes_from_hex(const Json& hex) {
  if (auto bytes = from_hex(hex.get<std::string>())) return *std::move(bytes);
  throw Error("the stored job is malformed: a file's content is not hexadecimal");
}

JobSpec read_format_1(const Json& submission) {
  JobSpec job;
  take(submission, "array_index", job.array_index);
  take(submission, "requeues", job.policy.requeues);
  take(submission, "joining_jobs", job.policy.joining_jobs);
  take(submission, "sandbox", job.policy.sandbox);
  take(submission, "dashboard", job.policy.dashboard);
  job.policy.poll = Seconds(submission.value("poll", job.policy.poll.count()));

  const Json& map = submission.at("job");
  map.at("name").get_to(job.name);
  take_shared_keys(map, job);
  job.srun = old_options(at_key(map, "srun"));
  take(map, "gpu_request", job.gpu_request);
  take(map, "framework", job.framework);
  take(map, "setup", job.setup);
  take(map, "node_setup", job.node_setup);
  take(map, "teardown", job.teardown);
  take(map, "fabric", job.fabric);
  take(map, "success", job.success);
  take_time(map, "teardown_timeout", job.teardown_timeout);
  take_time(map, "deadline", job.deadline);
  take_time(map, "linger", job.linger);
  job.per_node = at_key(map, "launch") == "per-node";
  job.restart = old_restart(at_key(map, "restart"));
  job.checkpoint = old_checkpoint(at_key(map, "checkpoint"));
  const Json& modules = at_key(map, "modules");
  take(modules, "purge", job.modules.purge);
  take(modules, "use", job.modules.use);
  take(modules, "load", job.modules.load);
  if (map.contains("train")) job.train = old_train(map.at("train"));
  if (map.contains("code")) job.code = old_code(map.at("code"));
  if (map.contains("reproducible")) {
    Stepping& stepping = job.stepping.emplace();
    take(map, "reproducible", stepping.reproducible);
    take(map, "shards", stepping.shards);
  }
  if (map.contains("tensorboard")) {
    TensorBoard& board = job.tensorboard.emplace();
    take(map.at("tensorboard"), "logdir", board.logdir);
    take(map.at("tensorboard"), "public", board.is_public);
  }
  for (const auto& [name, role] : map.at("roles").items()) {
    derive_placement(job, job.roles.emplace_back(old_role(name, role)));
  }
  return job;
}

}  // namespace sgang::spec
