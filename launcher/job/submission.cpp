#include "launcher/job/submission.h"

#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "engine/config/config_json.h"
#include "launcher/job/format_1.h"

template <>
struct nlohmann::adl_serializer<sgang::spec::Seconds> {
  static void to_json(sgang::Json& json, sgang::spec::Seconds value) { json = value.count(); }
  static void from_json(const sgang::Json& json, sgang::spec::Seconds& value) {
    value = sgang::spec::Seconds(json.get<int64_t>());
  }
};

namespace sgang::spec {

// Format 2 is JobSpec, field by field. A field that a record lacks keeps its default, so adding one
// needs no new format. Renaming one, or changing its meaning, does.
constexpr int submission_format = 2;

// Only where the value is to be found.
SGANG_JSON_FIELDS(Secret, variable, file)
SGANG_JSON_FIELDS(Login, username, password)
SGANG_JSON_FIELDS(Bucket, path, endpoint, region, provider, access_key, secret_key)

// JSON cannot hold bytes that are not UTF-8.
static void to_json(Json& json, const VolumeFile& file) {
  json["name"] = file.name;
  if (!file.secret.empty()) {
    json["secret"] = file.secret;
  } else if (is_utf8(file.content)) {
    json["content"] = file.content;
  } else {
    json["hex"] = to_hex(file.content);
  }
}
static void from_json(const Json& json, VolumeFile& file) {
  json.at("name").get_to(file.name);
  if (json.contains("secret")) json.at("secret").get_to(file.secret);
  file.content = json.contains("hex") ? bytes_from_hex(json.at("hex")) : json.value("content", "");
}

SGANG_JSON_FIELDS(Volume, name, mount, read_only, sub_path, source, path, nfs, bucket, files, mode)
SGANG_JSON_FIELDS(Code, source, from, ref, mount, keep_name, limit, login)
SGANG_JSON_FIELDS(Image, uri, runtime, fallback, args, own_workdir, writable, login)
SGANG_JSON_FIELDS(TensorBoard, logdir, is_public)
SGANG_JSON_FIELDS(Command, arguments, script)
SGANG_JSON_FIELDS(Gpus, count, type)
SGANG_JSON_FIELDS(SlurmOption, name, value)
SGANG_JSON_FIELDS(Role, name, min_replicas, max_replicas, nodes, per_node, cpus, gpus, memory,
                  command, restart, slurm, bundle, args, env, secrets, image, volumes, workdir)
SGANG_JSON_FIELDS(SetupProgram, keys, role, each)
SGANG_JSON_FIELDS(Restart, policy, max, requeue, signal, grace, requeue_on_exit, silence, stall,
                  rescue, standby)
SGANG_JSON_FIELDS(Stepping, reproducible, shards)
SGANG_JSON_FIELDS(Modules, purge, use, load)
SGANG_JSON_FIELDS(PortRange, first, last)
SGANG_JSON_FIELDS(Policy, requeues, joining_jobs, poll, sandbox, dashboard)
// `directory`, `snapshot` and `stage` stand beside the job, as they did in format 1.
SGANG_JSON_FIELDS(JobSpec, name, policy, array_index, slurm, srun, gpu_request, roles, train,
                  stepping, checkpoint, command, framework, per_node, modules, setup, node_setup,
                  teardown, teardown_timeout, env, workdir, args, secrets, image, volumes, code,
                  tensorboard, fabric, restart, deadline, success, linger, once, launchers,
                  whole_nodes, setup_programs, collectives, ports, confines_gpus)

std::string encode_submission(const Submission& submission) {
  const JobSpec& job = submission.job;
  return dump_json({{"version", submission_format},
                    {"id", submission.id},
                    {"resume", submission.resume},
                    {"fresh", submission.fresh},
                    {"other_command", submission.other_command},
                    {"continues", submission.continues},
                    {"keeps_group", submission.keeps_group},
                    {"directory", job.directory},
                    {"snapshot", job.snapshot},
                    {"stage", job.stage},
                    {"job", job}});
}

Submission decode_submission(std::string_view text) {
  try {
    const Json json = parse_json(text);
    const int format = json.at("version").get<int>();
    if (format > submission_format) {
      throw Error("the job is stored in format {}, and this sgang reads up to {}: upgrade sgang",
                  format, submission_format);
    }
    JobSpec job = format == 1 ? read_format_1(json) : json.at("job").get<JobSpec>();
    // Every user of a job takes its first role, and divides by a role's bundle.
    if (job.roles.empty() ||
        std::ranges::any_of(job.roles, [](const Role& role) { return role.bundle < 1; })) {
      throw Error("the stored job is malformed: its roles are missing or damaged");
    }
    json.at("directory").get_to(job.directory);
    job.snapshot = json.value("snapshot", "");
    job.stage = json.value("stage", "");
    return {std::move(job),
            json.at("id").get<std::string>(),
            json.at("resume").get<bool>(),
            json.at("fresh").get<bool>(),
            json.value("other_command", false),
            json.value("continues", false),
            json.value("keeps_group", false)};
  } catch (const Json::exception& error) {
    throw Error("the stored job is malformed: {}", error.what());
  }
}

}  // namespace sgang::spec
