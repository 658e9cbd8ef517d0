#include "launcher/jobfile/encode.h"

#include "base/text.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/jobfile/keys.h"

namespace sgang::spec {
namespace {

constexpr int submission_version = 1;

// Calls visit(key, path, value) for each key that applies to the job.
template <typename Visit>
void for_each_value(JobSpec job, const Visit& visit) {
  for (const Key& key : keys()) {
    if (key.path.starts_with("train.") && !job.train) continue;
    std::vector<std::string> path = split(key.path, '.');
    for (Role& role : job.roles) {
      const bool per_role = path.front() == "roles";
      if (per_role) path[1] = role.name;
      if (const Json value = key.write({job, role}); !value.is_null()) visit(key, path, value);
      if (!per_role) break;
    }
  }
}

Json to_json(const JobSpec& job) {
  Json json;
  for_each_value(job, [&](const Key&, const std::vector<std::string>& path, const Json& value) {
    Json* slot = &json;
    for (const std::string& name : path) slot = &(*slot)[name];
    *slot = value;
  });
  return json;
}

std::string plain_text(const Json& value) {
  return value.is_string() ? value.get<std::string>() : dump_json(value);
}

yaml::Node to_node(const Json& json) {
  using Kind = yaml::Node::Kind;
  if (json.is_null()) return {};
  if (json.is_primitive()) return {.kind = Kind::scalar, .text = plain_text(json)};
  yaml::Node node{.kind = json.is_array() ? Kind::list : Kind::map};
  for (const auto& [key, value] : json.items())
    node.children.emplace_back(to_node(value)).key = key;
  return node;
}

}  // namespace

std::string canonical_job(const JobSpec& job) { return dump_json(to_json(job)); }

std::map<std::string, std::string> result_settings(const JobSpec& job) {
  std::map<std::string, std::string> settings;
  for_each_value(job, [&](const Key& key, const auto&, const Json& value) {
    if (key.counts == Counts::always ||
        (key.counts == Counts::unless_default && value != default_of(key))) {
      settings.emplace(key.path, plain_text(value));
    }
  });
  // A library may move.
  if (job.train) settings["train.model"] = fs::path(job.train->model.text()).filename();
  // The number of threads decides the order of sums.
  if (job.train ? job.train->reproducible : job.stepping && job.stepping->reproducible) {
    settings["cpus"] = std::to_string(job.roles.front().cpus);
  }
  return settings;
}

std::string encode_submission(const Submission& submission) {
  const JobSpec& job = submission.job;
  Json json({{"version", submission_version},
             {"id", submission.id},
             {"resume", submission.resume},
             {"fresh", submission.fresh},
             {"directory", job.directory},
             {"array_index", job.array_index},
             {"joining_jobs", job.policy.joining_jobs},
             {"requeues", job.policy.requeues},
             {"sandbox", job.policy.sandbox},
             {"dashboard", job.policy.dashboard},
             {"poll", job.policy.poll.count()},
             {"job", to_json(job)}});
  if (submission.other_command) json["other_command"] = true;
  if (submission.continues) json["continues"] = true;
  if (submission.keeps_group) json["keeps_group"] = true;
  if (!job.snapshot.empty()) json["snapshot"] = job.snapshot;
  if (!job.stage.empty()) json["stage"] = job.stage;
  return dump_json(json);
}

Submission decode_submission(std::string_view text) {
  try {
    const Json json = parse_json(text);
    if (const int version = json.at("version").get<int>(); version > submission_version) {
      throw Error("the job is stored in format {}, and this sgang reads up to {}: upgrade sgang",
                  version, submission_version);
    }
    JobSpec job =
        read_job(to_node(json.at("job")), json.at("directory").get<std::string>(), {}).job;
    if (json.contains("array_index")) json.at("array_index").get_to(job.array_index);
    if (json.contains("joining_jobs")) json.at("joining_jobs").get_to(job.policy.joining_jobs);
    if (json.contains("requeues")) json.at("requeues").get_to(job.policy.requeues);
    job.policy.sandbox = json.value("sandbox", true);
    job.policy.dashboard = json.value("dashboard", true);
    job.snapshot = json.value("snapshot", "");
    job.stage = json.value("stage", "");
    job.policy.poll = Seconds(json.value("poll", job.policy.poll.count()));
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
