#include "launcher/jobfile/site.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "launcher/jobfile/field.h"
#include "launcher/jobfile/job_file.h"
#include "launcher/jobfile/keys/resource_keys.h"
#include "launcher/jobfile/keys/volume_keys.h"
#include "launcher/jobfile/shell_expansion.h"

namespace sgang::spec {
namespace {

using yaml::Node;
using Kind = Node::Kind;

// A key that is there with no value counts as given: it is how a job declines a default.
void merge_under(Node& over, const Node& under) {
  if (over.kind != Kind::map || under.kind != Kind::map) return;
  const bool options = over.key == "slurm" || over.key == "srun";
  std::vector<Node> missing;
  for (const Node& child : under.children) {
    const auto own = std::ranges::find_if(over.children, [&](const Node& other) {
      return options ? option_name(other.key) == option_name(child.key) : other.key == child.key;
    });
    if (own == over.children.end()) {
      missing.push_back(child);
    } else {
      merge_under(*own, child);
    }
  }
  // First, since a variable may use the ones above it.
  over.children.insert(over.children.begin(), missing.begin(), missing.end());
}

bool is_memory_option(const Node& node) {
  return node.key == "mem" || option_name(node.key).starts_with("mem-per-");
}

bool asks_for_memory(const Node& job) {
  const Node* const roles = job.find("roles");
  const Node* const slurm = job.find("slurm");
  return (slurm != nullptr && std::ranges::any_of(slurm->children, is_memory_option)) ||
         (roles != nullptr && std::ranges::any_of(roles->children, [](const Node& role) {
            return role.find("memory") != nullptr;
          }));
}

void tighten(Policy& policy, const Field& section) {
  const auto lower_limit = [](std::optional<int>& limit, const Field& field) {
    limit = std::min(limit.value_or(INT32_MAX), field.count(0, 1'000'000));
  };
  for (const Field& field : section.entries()) {
    const std::string& key = field.node().key;
    if (key == "requeues") {
      lower_limit(policy.requeues, field);
    } else if (key == "joining_jobs") {
      lower_limit(policy.joining_jobs, field);
    } else if (key == "poll") {
      policy.poll = std::max(policy.poll, field.duration());
    } else if (key == "sandbox") {
      policy.sandbox &= field.boolean();
    } else if (key == "dashboard") {
      policy.dashboard &= field.boolean();
    } else {
      field.unknown({"requeues", "joining_jobs", "poll", "sandbox", "dashboard"});
    }
  }
}

std::optional<PortRange> read_ports(const Field& field) {
  if (field.is(Kind::null)) return std::nullopt;
  if (field.text() == "any") return PortRange{};
  const auto range = PortRange::parse(field.text());
  // Lower ones are root's.
  if (!range || range->first < 1024)
    field.expected("a range from 1024 up, as in 60001-63000, or any");
  return range;
}

void resolve_volume(const std::map<std::string_view, const Volume*>& known, Volume& volume) {
  const auto named = known.find(volume.name);
  // Only the site knows where its nodes have an export, so its word on one wins.
  if (named == known.end() ||
      (volume.source != Volume::Source::unresolved && volume.source != Volume::Source::nfs)) {
    return;
  }
  Volume resolved = *named->second;
  resolved.mount = volume.mount;
  resolved.read_only |= volume.read_only;
  if (!volume.sub_path.empty()) resolved.sub_path = fs::path(resolved.sub_path) / volume.sub_path;
  volume = std::move(resolved);
}

void complete_image(const Image& defaults, Image& image) {
  if (image.empty()) return;
  if (image.runtime.empty()) image.runtime = defaults.runtime;
  if (image.fallback.empty()) image.fallback = defaults.fallback;
  if (image.args.empty()) image.args = defaults.args;
}

}  // namespace

void Site::resolve(JobSpec& job) const {
  complete_image(image, job.image);
  std::map<std::string_view, const Volume*> known;
  for (const Volume& volume : volumes) known.emplace(volume.name, &volume);
  for (Volume& volume : job.volumes) resolve_volume(known, volume);
  for (Role& role : job.roles) {
    complete_image(image, role.image);
    for (Volume& volume : role.volumes) resolve_volume(known, volume);
  }
  for (SetupProgram& program : job.setup_programs) {
    // What `--set image.runtime=...` says of the nodes holds for these images too.
    complete_image({.runtime = job.image.runtime, .fallback = job.image.fallback},
                   program.keys.image);
    complete_image(image, program.keys.image);
    for (Volume& volume : program.keys.volumes) resolve_volume(known, volume);
  }
}

void Site::add(std::string_view text, const fs::path& source) {
  const std::vector<std::string> names{"slurm",   "srun",    "gpu_request", "fabric",
                                       "env",     "restart", "home",        "policy",
                                       "volumes", "image",   "ports"};
  Node root = yaml::parse(text, source);
  if (root.kind != Kind::map && root.kind != Kind::null) {
    root.location.refuse("a site file must be a map of keys and values");
  }
  apply_shell_expansion_to_site(root, source.parent_path());
  Node given{.kind = Kind::map, .location = root.location};
  for (const Field& field : Field(root, "").entries()) {
    const std::string& key = field.node().key;
    if (std::ranges::count(names, key) == 0) field.unknown(names);
    if (key == "policy") {
      tighten(policy, field);
    } else if (key == "ports") {
      ports = read_ports(field);
    } else if (key == "image") {
      read_image_defaults(field, source.parent_path(), image);
    } else if (key == "volumes") {
      std::set<std::string_view> redefined;
      for (const Node& entry : field.node().children) redefined.insert(entry.key);
      std::erase_if(volumes, [&](const Volume& old) { return redefined.contains(old.name); });
      for (const Field& entry : field.entries()) {
        if (!entry.is(Kind::null))
          volumes.push_back(read_named_volume(entry, source.parent_path()));
      }
    } else if (key != "home") {
      given.children.push_back(field.node());
    } else if (!field.is(Kind::null)) {
      home = field.file_path(source.parent_path());
    }
  }
  merge_under(given, defaults);
  defaults = std::move(given);

  // A mistake shows now, and not only for the jobs that leave the key alone.
  Node sample = yaml::parse("{name: a, train: {data: d}}", source);
  fill_in(sample);
  read_job(std::move(sample), "/", {});
}

void Site::fill_in(Node& job) const {
  Node applicable = defaults;
  for (Node& section : applicable.children) {
    if (section.key == "slurm" && asks_for_memory(job)) {
      std::erase_if(section.children, is_memory_option);
    }
  }
  merge_under(job, applicable);
}

}  // namespace sgang::spec
