#include "launcher/jobfile/checks/programs.h"

#include <algorithm>

#include "base/text.h"

namespace sgang::spec {
namespace {

void check_tensorflow_roles(const JobFile& file) {
  const std::vector<std::string> names{"chief", "master", "worker", "ps", "evaluator"};
  for (const Role& role : file.job.roles) {
    const yaml::Location where = file.where("roles." + role.name);
    if (std::ranges::count(names, role.name) == 0) {
      where.refuse("TensorFlow has no role {}; {}", quote(role.name), suggest(role.name, names));
    }
    if (role.name != "worker" && role.name != "ps" && role.max_replicas > 1) {
      where.refuse("TensorFlow takes one {}, not {}", role.name, role.max_replicas);
    }
  }
}

// TensorFlow's parameter servers and evaluator never exit.
std::string default_success(const JobSpec& job) {
  if (job.framework != Framework::tensorflow || job.stepping) return "all";
  for (const char* name : {"chief", "master", "worker"}) {
    if (std::ranges::find(job.roles, name, &Role::name) != job.roles.end()) return name;
  }
  return "all";
}

}  // namespace

void complete_program(JobFile& file) {
  JobSpec& job = file.job;
  if (job.framework == Framework::tensorflow) check_tensorflow_roles(file);
  if (!file.given({"success"})) job.success = default_success(job);
  std::vector<std::string> names{"all"};
  for (const Role& role : job.roles) {
    for (int index = 0; index < role.tasks(); ++index) {
      if (decides_success(job, role, index)) return;
    }
    names.insert(names.end(), {role.name, role.name + "-0"});
  }
  // A job whose every role restarts always is a service, which runs until it is cancelled.
  if (job.success == "all") return;
  file.where("success").refuse("success cannot be {}; {}", quote(job.success),
                               suggest(job.success, names));
}

}  // namespace sgang::spec
