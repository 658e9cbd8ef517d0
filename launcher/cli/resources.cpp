#include "launcher/cli/resources.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/cli/site_files.h"
#include "launcher/cli/snapshots.h"
#include "launcher/command/shell_words.h"
#include "launcher/host/buckets.h"
#include "launcher/host/code.h"
#include "launcher/host/image.h"
#include "launcher/host/stage.h"
#include "launcher/host/tool.h"
#include "launcher/host/volumes.h"
#include "launcher/job/secrets.h"
#include "launcher/job/setup_programs.h"
#include "launcher/queue/observer.h"
#include "launcher/report/outputs.h"
#include "launcher/secrets/values.h"
#include "launcher/slurm/client.h"
#include "launcher/store/record.h"

namespace sgang::cli {
namespace {

class Survey {
 public:
  Survey(const spec::JobFile& file, bool submits) : file_(file), job_(file.job), submits_(submits) {
    for (const spec::Volume& volume : job_.volumes) look_at("volumes", volume);
    for (const spec::Role& role : job_.roles) {
      for (const spec::Volume& volume : role.volumes) look_at(key_of(role, "volumes"), volume);
      look_at_image(job_, role, role.image.empty() ? "image" : key_of(role, "image"));
    }
    for (const spec::SetupProgram& program : job_.setup_programs) look_at_program(program);
    if (host::has_buckets(job_)) {
      attempt("volumes", !job_.has_setup(),
              [&] { host::require_tool("rclone", environment_, "a bucket"); });
    }
    for (const spec::Secret* secret : spec::secrets_for_nodes(job_)) {
      attempt("secrets", !job_.has_setup() && !spec::uses_variables(secret->file),
              [&] { spec::secret_bytes(*secret, environment_); });
    }
    attempt("secrets", true, [&] { spec::pack_secrets(job_, environment_); });
    if (job_.code && job_.code->from.starts_with('/') && !fs::exists(job_.code->from)) {
      report("code", false, "there is no " + job_.code->from);
    }
  }

 private:
  static std::string key_of(const spec::Role& role, const std::string& key) {
    return "roles." + role.name + "." + key;
  }

  // `certain` means that the nodes will have the same problem as this host.
  void report(const std::string& key, bool certain, const std::string& text) {
    if (certain && submits_) file_.where(key).refuse("{}", text);
    if (!reported_.insert(text).second) return;
    log_line(fmt::format("{}: warning: {}", file_.where(key).text(), text));
  }

  template <typename Check>
  void attempt(const std::string& key, bool certain, const Check& check) {
    std::string problem;
    try {
      check();
    } catch (const InputError& error) {
      problem = error.what();
    }
    if (!problem.empty()) report(key, certain, problem);
  }

  // Each search goes through all the site's names, so only the first few mistakes get one.
  std::optional<std::string> volume_meant_by(const std::string& name) {
    constexpr size_t most_searches = 10;
    if (const auto known = meant_.find(name); known != meant_.end()) return known->second;
    if (meant_.size() == most_searches) return std::nullopt;
    std::vector<std::string> names;
    for (const spec::Volume& known : site().volumes) names.push_back(known.name);
    return meant_[name] = nearest(name, names);
  }

  void look_at(const std::string& key, const spec::Volume& volume) {
    if (volume.source == spec::Volume::Source::unresolved) {
      const auto near = volume_meant_by(volume.name);
      return report(
          key, true,
          fmt::format("no site file or manifest defines the volume {}; {}", quote(volume.name),
                      near ? "did you mean " + quote(*near) + "?"
                           : "see `sgang data list`, or write a path as ./PATH"));
    }
    // A variable may be set only on the nodes, and a hook may be what makes the directory.
    if (spec::uses_variables(volume.path) || !job_.setup.empty()) return;
    attempt(key, true, [&] { host::require_source(job_, volume, environment_, false); });
  }

  // A cluster with pyxis often has enroot on its nodes alone.
  bool nodes_have_enroot(const spec::Image& image) const {
    if (!host::may_use_enroot(image)) return false;
    // Asked once, since srun may take seconds to answer.
    static const bool has_pyxis =
        process::find_program("srun", environment_) &&
        std::ranges::count(slurm::srun_options_with_values(), "container-image") > 0;
    return has_pyxis;
  }

  void look_at_program(const spec::SetupProgram& program) {
    const std::string key = "node_setup." + program.keys.name;
    if (!program.role.empty() &&
        std::ranges::count(job_.roles, program.role, &spec::Role::name) == 0) {
      file_.where(key + ".role").refuse("the job has no role {}", quote(program.role));
    }
    for (const spec::Volume& volume : program.keys.volumes) look_at(key + ".volumes", volume);
    const spec::JobSpec own = spec::job_running(job_, program);
    spec::Role role = own.roles.front();
    role.name = program.keys.name;
    look_at_image(own, role, key + ".image");
  }

  void look_at_image(const spec::JobSpec& job, const spec::Role& role, const std::string& key) {
    const spec::Image& image = job.image_of(role);
    // One that is named may be only on the nodes.
    const bool named = !image.runtime.empty() && image.runtime != "auto" && image.runtime != "host";
    host::Runtime runtime;
    bool chosen = false;
    attempt(key, !named && !job_.has_setup(), [&] {
      try {
        runtime = host::choose_runtime(image, environment_);
      } catch (const InputError&) {
        if (!nodes_have_enroot(image)) throw;
        runtime.kind = host::Runtime::Kind::enroot;
      }
      chosen = true;
    });
    if (!chosen || runtime.kind != host::Runtime::Kind::host) {
      if (image.is_path() && !spec::uses_variables(image.uri) && !fs::exists(image.uri)) {
        report(key, job_.setup.empty(), "there is no image " + image.uri);
      }
      return;
    }
    if (!image.empty() && image.runtime != "host") {
      report(key, false,
             fmt::format("there is no container runtime here; nodes without one run the job "
                         "on the host, and not in {}",
                         image.uri));
    }
    attempt(key, image.runtime == "host" || (!named && !job_.has_setup()),
            [&] { host::require_command_for_host(job, role); });
    if (!submits_) return;
    attempt("volumes", false, [&] { host::require_namespace_for(job, role, environment_); });
  }

  const spec::JobFile& file_;
  const spec::JobSpec& job_;
  bool submits_;
  process::Environment environment_ = process::current_environment();
  std::set<std::string> reported_;
  std::map<std::string, std::optional<std::string>> meant_;
};

bool sends_it(const spec::JobSpec& next, const store::Record& earlier) {
  try {
    return host::takes_over_copies(next, report::job_in(earlier));
  } catch (const Error&) {
    return false;
  }
}

}  // namespace

void warn_of_resources(const spec::JobFile& file) { const Survey survey(file, false); }
void require_resources(const spec::JobFile& file) { const Survey survey(file, true); }

void warn_of_unsent_data(const std::string& name, const store::Owner& owner,
                         const spec::JobSpec& next) {
  for (const store::Record& record : store::Record::all(name, owner)) {
    if (report::unsent_data(record).empty() || queue::is_active(record) || sends_it(next, record))
      continue;
    log_line(
        fmt::format("warning: an earlier {} has data that is not in its bucket; "
                    "`sgang data push {}` copies it back",
                    name, spec::quote_for_bash(record.path().native())));
  }
}

void require_unsupervised(const spec::JobFile& file, const std::string& way) {
  const spec::JobSpec& job = file.job;
  const auto refuse = [&](const char* key, const char* what) {
    file.where(key).refuse("{} cannot give a job {}; use sgang run or sgang submit", way, what);
  };
  if (job.code) refuse("code", "its code");
  if (host::has_buckets(job)) refuse("volumes", "a bucket");
  for (const spec::Image* image : spec::all_images(job)) {
    if (image->runtime != "host" && !image->is_path()) refuse("image", "that image");
  }
  if (!job.setup_programs.empty()) refuse("node_setup", "programs in node_setup");
  if (!job.teardown.empty()) refuse("teardown", "a teardown");
  if (job.deadline) refuse("deadline", "a deadline");
}

void carry_secrets(const spec::JobSpec& job) {
  ::unsetenv(spec::secrets_variable);
  const std::string pack = spec::pack_secrets(job, process::current_environment());
  if (!pack.empty()) ::setenv(spec::secrets_variable, pack.c_str(), 1);
}

void freeze_code(spec::JobSpec& job, const yaml::Location& where) {
  if (!job.code || !job.snapshot.empty()) return;
  const fs::path target = store::home() / "code" / job.name / store::Record::new_stamp();
  try {
    const std::string taken = host::take_snapshot(job, target, store::home());
    seal_snapshot(target);
    log_line(fmt::format("code: {}, in {}", taken, target.native()));
  } catch (const Error& error) {
    where.refuse("{}", error.what());
  }
}

void discard_snapshot(const spec::JobSpec& job) {
  if (!job.snapshot.empty()) remove_snapshot(job.snapshot);
}

}  // namespace sgang::cli
