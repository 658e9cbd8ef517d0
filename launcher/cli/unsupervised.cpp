#include "launcher/cli/unsupervised.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job/secrets.h"
#include "launcher/jobfile/keys/secret_keys.h"
#include "launcher/slurm/client.h"

namespace sgang::cli {
namespace {

class StepCheck {
 public:
  StepCheck(const spec::JobFile& file, const plan::Request& request)
      : file_(file), job_(file.job), request_(request) {
    check_resources();
    check_supervision();
    check_roles();
    // Inside an allocation there is nothing more to ask for.
    if (request.program != "srun" || !slurm::current_job()) check_allocation();
    for (const auto& [name, value] : job_.srun) {
      need(is_own("srun." + name) && (request.program != "srun" || !is_asked(name)), "srun." + name,
           fmt::format("srun's --{}", name));
    }
  }

  std::optional<Unmet> first;

 private:
  void need(bool unmet, const std::string& key, const std::string& what) {
    if (unmet && !first) first = {key, what};
  }

  // As opposed to a default, sgang's or the site's.
  bool is_own(const std::string& key) const {
    const yaml::Node* node = &file_.root;
    for (const std::string& name : split(key, '.')) {
      if (node = node->find(name); node == nullptr) return false;
    }
    return node->location.source == file_.root.location.source;
  }

  // With any value, since an option overrides the file.
  bool is_asked(const std::string& name) const {
    const std::string prefix = request_.program == "srun" ? "slurm" : request_.program;
    return !request_.complete || request_.options.contains(name) ||
           get_env(spec::as_variable_name(prefix + "_" + (name == "time" ? "timelimit" : name))
                       .c_str());
  }

  bool asks_for_any(std::initializer_list<const char*> names) const {
    return std::ranges::any_of(names, [&](const char* name) { return is_asked(name); });
  }

  void check_resources() {
    need(job_.code.has_value(), "code", "its code");
    need(!job_.volumes.empty(), "volumes", "volumes");
    need(!job_.setup_programs.empty(), "node_setup", "programs in node_setup");
    for (const spec::Image* image : spec::all_images(job_)) {
      need(image->runtime != "host", "image", "an image");
    }
    for (const spec::Secret* secret : spec::secrets_for_nodes(job_)) {
      need(secret->value.has_value(), "secrets", "a secret that is given by value");
    }
  }

  void check_supervision() {
    need(!job_.teardown.empty(), "teardown", "a teardown");
    need(job_.tensorboard.has_value(), "tensorboard", "a TensorBoard");
    need(job_.deadline.has_value(), "deadline", "a deadline");
    need(job_.stepping.has_value(), "checkpoint.every",
         "the checkpoints of sgang.Run or sgang.keep");
    need(is_own("success") && job_.success != "all", "success", "an end before all have ended");
    const bool restarts = job_.restart.policy != spec::RestartPolicy::never && job_.restart.max > 0;
    for (const std::string key : {"restart.policy", "restart.max"}) {
      need(restarts && is_own(key), key, "restarts");
    }
    need(job_.restart.requeue > 0 && is_own("restart.requeue"), "restart.requeue", "requeues");
    for (const std::string key : {"requeue_on_exit", "signal", "grace", "silence", "stall"}) {
      need(is_own("restart." + key), "restart." + key, "its restart." + key);
    }
  }

  bool starts_in(const std::string& workdir) const {
    std::error_code ignored;
    return request_.options.contains("chdir") || fs::equivalent(workdir, ".", ignored);
  }

  void check_roles() {
    for (const spec::Role& role : job_.roles) {
      const std::string key = "roles." + role.name + ".";
      need(!role.volumes.empty(), key + "volumes", "volumes");
      need(role.restart && role.restart != spec::RestartPolicy::never && job_.restart.max > 0,
           key + "restart", "restarts");
      // The one command that srun is given can stand in for one command alone.
      need(job_.roles.size() > 1 && (!role.command.empty() || !role.args.empty()),
           key + (role.command.empty() ? "args" : "command"), "a command for each role");
      const std::string workdir = role.workdir.empty() ? "workdir" : key + "workdir";
      need(is_own(workdir) && !starts_in(job_.workdir_of(role)), workdir,
           "another directory than srun's, which --chdir sets");
    }
  }

  void check_allocation() {
    const auto option = [&](const std::string& key, const std::string& name) {
      need(is_own(key) && !is_asked(name), key,
           fmt::format("a --{} that {} has not been given", name, request_.program));
    };
    for (const auto& [name, value] : job_.slurm) option("slurm." + name, name);
    for (const spec::Role& role : job_.roles) {
      const std::string key = "roles." + role.name + ".";
      for (const auto& [name, value] : role.slurm) option(key + "slurm." + name, name);
      const auto resource = [&](bool wanted, const char* name, const char* what,
                                std::initializer_list<const char*> options) {
        need(wanted && !asks_for_any(options) && !is_asked("exclusive"), key + name,
             fmt::format("{} that {} has not been asked for", what, request_.program));
      };
      resource(
          role.gpus.count > 0, "gpus", "GPUs",
          {"gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task"});
      resource(role.memory.has_value(), "memory", "memory", {"mem", "mem-per-cpu", "mem-per-gpu"});
      resource(role.cpus > 1 && is_own(key + "cpus"), "cpus", "CPUs",
               {"cpus-per-task", "cpus-per-gpu", "tres-per-task"});
    }
  }

  const spec::JobFile& file_;
  const spec::JobSpec& job_;
  const plan::Request& request_;
};

}  // namespace

std::optional<Unmet> unmet_in_step(const spec::JobFile& file, const plan::Request& request) {
  return StepCheck(file, request).first;
}

}  // namespace sgang::cli
