#include "launcher/jobfile/job_file.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/jobfile/checks/collectives.h"
#include "launcher/jobfile/checks/consistency.h"
#include "launcher/jobfile/checks/secret_uses.h"
#include "launcher/jobfile/checks/sizes.h"
#include "launcher/jobfile/deepspeed/deepspeed.h"
#include "launcher/jobfile/keys/keys.h"
#include "launcher/jobfile/keys/slurm_options.h"
#include "launcher/jobfile/keys/train_keys.h"
#include "launcher/jobfile/overrides.h"
#include "launcher/jobfile/shell_expansion.h"

namespace sgang::spec {
namespace {

using Kind = yaml::Node::Kind;

// The keys and sections directly inside a section such as "train.".
std::vector<std::string> names_in(const std::string& section) {
  std::vector<std::string> names;
  for (const Key& key : keys()) {
    if (!key.path.starts_with(section)) continue;
    const std::string name = split(key.path.substr(section.size()), '.').front();
    if (std::ranges::count(names, name) == 0) names.push_back(name);
  }
  return names;
}

const Key* find_key(const std::string& path) {
  const auto it = std::ranges::find(keys(), path, &Key::path);
  return it == keys().end() ? nullptr : &*it;
}

[[noreturn]] void refuse_unknown(const Field& field, const std::vector<std::string>& names) {
  // The commonest mistake is a right key at the wrong depth.
  const std::string& name = field.node().key;
  for (const Key& key : keys()) {
    if (key.path != name && !key.path.ends_with("." + name)) continue;
    if (key.path != name && find_key(name) != nullptr && name != "restart") continue;
    std::string place(key.path);
    if (const size_t star = place.find('*'); star != std::string::npos) {
      place.replace(star, 1, "worker");
    }
    if (place == name) place += " at the top level";
    if (nearest(name, names) && name != "nodes") break;
    field.node().key_location.refuse("unknown key {} here; did you mean {}?", quote(name), place);
  }
  field.unknown(names);
}

void read_section(const Field& section, const std::string& prefix, Target target);

void read_roles(const Field& section, JobSpec& job) {
  for (const Field& field : section.entries()) {
    const std::string& name = field.node().key;
    if (!field.is(Kind::map) && find_key("roles.*." + name) != nullptr) {
      field.node().key_location.refuse("{} belongs inside a role, as in roles.worker.{}",
                                       quote(name), name);
    }
    read_section(field, "roles.*.", {job, job.roles.emplace_back(Role{.name = name})});
  }
}

void read_section(const Field& section, const std::string& prefix, Target target) {
  if (const Key* type = find_key(prefix + "type"); type != nullptr && section.is(Kind::scalar)) {
    return type->read(section, target);
  }
  if (prefix == "train.loss_scale." && section.is(Kind::scalar)) {
    return read_short_loss_scale(section, target.train().loss_scale);
  }
  const std::vector<std::string> names = names_in(prefix);
  for (const Field& field : section.entries()) {
    const std::string& name = field.node().key;
    // A place to define anchors, as Compose and GitLab files have.
    if (prefix.empty() && (name.starts_with("x-") || name.starts_with('.'))) continue;
    if (std::ranges::count(names, name) == 0) refuse_unknown(field, names);
    const std::string path = prefix + name;
    if (path == "train") target.train();
    if (field.is(Kind::null)) continue;
    if (const Key* key = find_key(path)) {
      key->read(field, target);
    } else if (path == "roles") {
      read_roles(field, target.job);
    } else {
      read_section(field, path + ".", target);
    }
  }
}

void enforce(const Policy& policy, JobFile& file) {
  JobSpec& job = file.job;
  job.policy = policy;
  if (!policy.requeues) return;
  if (job.restart.requeue > policy.requeues) {
    file.where("restart.requeue")
        .refuse("this site's policy allows {}", counted(*policy.requeues, "requeue"));
  }
  if (job.train && !job.restart.requeue) job.restart.requeue = policy.requeues;
  if (*policy.requeues > 0 || job.slurm_option("no-requeue") != nullptr) return;
  std::erase_if(job.slurm, [](const SlurmOption& option) { return option.name == "requeue"; });
  job.slurm.push_back({"no-requeue"});
}

}  // namespace

bool JobFile::given(std::initializer_list<std::string_view> path) const {
  const yaml::Node* node = &root;
  for (const std::string_view name : path) {
    if (node = node->find(name); node == nullptr) return false;
  }
  return true;
}

yaml::Location JobFile::where(std::string_view path) const {
  const yaml::Node* node = &root;
  yaml::Location location = root.location;
  for (const std::string& name : split(path, '.')) {
    const auto child = std::ranges::find(node->children, name, &yaml::Node::key);
    if (child == node->children.end()) break;
    node = &*child;
    location = node->key_location;
  }
  return location;
}

JobFile read_job(yaml::Node root, const fs::path& directory, const fs::path& checkpoint_root,
                 const Environment& environment) {
  JobFile file{.root = std::move(root)};
  if (file.root.kind == Kind::null) {
    file.root.location.refuse("the file is empty; a job needs a name, and train or command");
  }
  JobSpec& job = file.job;
  job.directory = directory;
  if (!is_utf8(job.directory) || job.directory.find_first_of("\r\n") != std::string::npos) {
    file.root.location.refuse("the name of its directory must be one line of UTF-8");
  }
  Role none;
  read_section(Field(file.root, ""), "", {job, none});
  if (job.roles.empty()) job.roles.emplace_back();
  complete_roles(file, environment);
  if (file.given({"train", "deepspeed_config"})) {
    merge_deepspeed_config(file, environment);
    job.train.emplace();
    read_section(Field(*file.root.find("train"), "train"), "train.", {job, none});
  }
  complete_and_check(file);
  if (const yaml::Node* slurm = file.root.find("slurm")) {
    read_slurm_options(Field(*slurm, "slurm"), job);
  }
  if (file.spread_over != 0 && job.slurm_option("nodes") == nullptr) {
    job.slurm.push_back({"nodes", std::to_string(file.spread_over)});
  }
  const SlurmOption* const exclusive = job.slurm_option("exclusive");
  job.whole_nodes = exclusive != nullptr && !exclusive->value &&
                    std::ranges::none_of(job.roles, [&](const Role& role) {
                      return file.given({"roles", role.name, "cpus"});
                    });
  check_collectives(file);
  if (job.workdir.empty()) job.workdir = escape_variables(job.directory);
  if (job.checkpoint.dir.empty()) {
    job.checkpoint.dir = escape_variables((checkpoint_root / job.name).native());
  }
  return file;
}

JobFile parse_job(std::string_view text, const std::string& source, const fs::path& directory,
                  const ReadOptions& options) {
  return job_from_tree(yaml::parse(text, source), directory, options);
}

JobFile job_from_tree(yaml::Node root, const fs::path& directory, const ReadOptions& options) {
  apply_overrides(root, options.overrides);
  apply_flags(root, options.flags);
  options.site.fill_in(root);
  apply_shell_expansion(root, directory, options.environment);
  JobFile file = read_job(std::move(root), directory, options.checkpoint_root, options.environment);
  enforce(options.site.policy, file);
  options.site.resolve(file.job);
  require_hidden_secrets(file, options.environment);
  require_startable_sizes(file);
  return file;
}

SourceFile read_source(const fs::path& path) {
  std::string text;
  try {
    text = read_file(path, yaml::largest_file + 1);
  } catch (const Error& error) {
    throw InputError("{}", error.what());
  }
  // A pipe, such as /dev/stdin, has no directory of its own.
  const bool piped = !fs::is_regular_file(path) || path.native().starts_with("/dev/std");
  return {text, piped ? fs::current_path() : fs::canonical(fs::absolute(path).parent_path())};
}

}  // namespace sgang::spec
