#include "launcher/jobfile/option_paths.h"

#include <algorithm>
#include <set>
#include <span>

#include "base/text.h"
#include "launcher/command/slurm_paths.h"
#include "launcher/job/word_list.h"
#include "launcher/jobfile/checks/secret_values.h"
#include "launcher/jobfile/overrides.h"

namespace sgang::spec {
namespace {

using yaml::Node;

bool is_of_one_rank(std::string_view name) {
  return is_one_of(
      "RANK LOCAL_RANK NODE_RANK SGANG_RANK SGANG_LOCAL_RANK SGANG_NODE_* SGANG_ROLE* SGANG_TMPDIR "
      "SLURM_PROCID SLURM_LOCALID SLURM_NODEID SLURMD_NODENAME",
      name);
}

// What Slurm has to say it, if anything.
std::string_view pattern_for(std::string_view name) {
  if (is_one_of("SLURM_JOB_ID SLURM_JOBID", name)) return "%j";
  if (name == "SLURM_ARRAY_JOB_ID") return "%A";
  if (name == "SLURM_ARRAY_TASK_ID") return "%a";
  return name == "SLURM_JOB_NAME" ? "%x" : "";
}

class OptionPaths {
 public:
  OptionPaths(const Node& job, std::string directory, Environment environment)
      : directory_(std::move(directory)),
        hooked_(job.find("setup") != nullptr || job.find("modules") != nullptr),
        values_(std::move(environment)) {
    // These are of the job that this one is submitted from.
    std::erase_if(values_, [](const auto& entry) {
      return entry.first.starts_with("SLURM") || is_of_one_rank(entry.first) ||
             is_one_of("SGANG_CHECKPOINT_DIR SGANG_CODE SGANG_RESTART_COUNT", entry.first);
    });
    if (const Node* name = job.find("name")) values_["SGANG_JOB_NAME"] = name->text;
    learn_secrets(job);
    if (const Node* roles = job.find("roles")) {
      for (const Node& role : roles->children) learn_secrets(role);
    }
    if (const Node* env = job.find("env")) {
      for (const Node& variable : env->children) learn(variable);
    }
  }

  void apply(Node& section) const {
    for (Node& option : section.children) {
      const std::string name = option_name(option.key);
      if (!may_name_path(name)) continue;
      const bool is_list = option.kind == Node::Kind::list;
      for (Node& item : is_list ? std::span(option.children) : std::span(&option, 1)) {
        try {
          require_no_secret(item.text);
          if (section.key == "srun") {
            require_on_batch_host(item.text);
          } else {
            item.text = slurm_path(name, with_patterns(name, item.text), directory_, values_);
          }
        } catch (const InputError& error) {
          item.location.refuse("{}.{}: {}", section.key, name, error.what());
        }
      }
    }
  }

 private:
  void learn_secrets(const Node& keys) {
    if (keys.find("secrets") == nullptr) return;
    for (const Node& secret : keys.find("secrets")->children) {
      secrets_.insert(secret.key);
      if (const Node* source = secret.find("env")) secrets_.insert(source->text);
      if (secret.text.starts_with("${")) {
        secrets_.insert(secret.text.substr(2, secret.text.size() - 3));
      }
    }
  }

  void learn(const Node& variable) {
    constexpr size_t longest_path = 4096;  // Each variable can double the one above.
    std::optional<std::string> value;
    try {
      const std::vector<std::string> used = variables_in(variable.text);
      if (std::ranges::any_of(used, [&](const auto& name) { return is_secret(name); })) {
        secrets_.insert(variable.key);
      }
      if (variable.kind == Node::Kind::scalar && variable.text.size() <= longest_path) {
        if (std::ranges::none_of(used, is_of_one_rank)) on_batch_host_.insert(variable.key);
        value = expand(variable.text, values_);
      }
    } catch (const InputError&) {
      value.reset();  // Only the nodes know it.
    }
    values_.erase(variable.key);
    if (value && value->size() <= longest_path) values_[variable.key] = *value;
  }

  bool is_secret(const std::string& name) const {
    return secrets_.contains(name) || is_well_known_secret(name);
  }

  void require_no_secret(const std::string& text) const {
    for (const std::string& name : variables_in(text)) {
      if (!is_secret(name)) continue;
      throw InputError("the secret {} would show in the process list, and in Slurm's records",
                       name);
    }
  }

  void require_on_batch_host(const std::string& text) const {
    Environment known;
    for (const std::string& name : variables_in(text)) {
      if (is_of_one_rank(name)) {
        throw InputError(
            "{} differs between the ranks, and srun is given one path; Slurm's %t is the task and "
            "%N its node",
            name);
      }
      if (hooked_ || values_.contains(name) || on_batch_host_.contains(name) ||
          is_one_of("SLURM* SGANG_CHECKPOINT_DIR SGANG_CODE SGANG_RESTART_COUNT", name)) {
        known[name] = name;
      }
    }
    expand(text, known);
  }

  // Slurm knows the job's id when it opens the file.
  static std::string with_patterns(std::string_view option, std::string text) {
    if (!has_patterns(option)) return text;
    const std::vector<std::string> used = variables_in(text);
    for (const std::string& name : std::set(used.begin(), used.end())) {
      const std::string_view pattern = pattern_for(name);
      const std::string reference = "${" + name + "}";
      for (size_t at = 0; !pattern.empty() && (at = text.find(reference, at)) != text.npos; ++at) {
        if (at == 0 || text[at - 1] != '$') text.replace(at, reference.size(), pattern);
      }
    }
    return text;
  }

  std::string directory_;
  bool hooked_;  // `setup` may export anything
  Environment values_;
  std::set<std::string> secrets_;
  std::set<std::string> on_batch_host_;  // the job's own variables that have a value there
};

}  // namespace

void expand_option_paths(Node& job, const fs::path& directory, const Environment& environment) {
  const OptionPaths paths(job, directory, environment);
  for (Node& section : job.children) {
    if (is_one_of("slurm srun", section.key)) paths.apply(section);
    if (section.key != "roles") continue;
    for (Node& role : section.children) {
      for (Node& own : role.children) {
        if (own.key == "slurm") paths.apply(own);
      }
    }
  }
}

}  // namespace sgang::spec
