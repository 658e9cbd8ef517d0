#include "launcher/import/sbatch/roles.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/import/sbatch/options.h"

namespace sgang::import::sbatch {
namespace {

// Of --het-group=0,2-3, as far as the job has them.
std::vector<size_t> groups_in(const std::string& list, size_t components) {
  std::vector<size_t> groups;
  for (const std::string& range : split(list, ',')) {
    const auto first = to_number<size_t>(range.substr(0, range.find('-')));
    const auto last = to_number<size_t>(range.substr(range.find('-') + 1));
    if (!first || !last || *last >= components || groups.size() > components) return {};
    for (size_t group = *first; group <= *last; ++group) groups.push_back(group);
  }
  return groups;
}

void add_srun_options(Options& all, const Options& own, Script& script) {
  for (const auto& [name, option] : own) {
    if (all.try_emplace(name, option).first->second.value == option.value) continue;
    script.leave_out(option.where, fmt::format("srun's --{} cannot differ between roles", name));
  }
}

}  // namespace

Roles roles_of(const Launch& launch, const std::vector<Resources>& allocation, Script& script) {
  std::map<size_t, Role> found;
  Roles result;
  for (const Step& step : launch.steps) {
    const Location where = script.at(step.offset);
    const Step::Part* program = nullptr;
    for (size_t i = step.parts.size(); i-- > 0;) {
      if (!step.parts[i].words.empty()) program = &step.parts[i];
      Options options = step.parts[i].options;
      auto named = take(options, "het-group");
      if (!named) named = take(options, "pack-group");
      const std::vector<size_t> groups =
          groups_in(named ? named->text() : std::to_string(i), allocation.size());
      if (groups.empty() || found.contains(groups[0])) {
        script.leave_out(where,
                         "each of srun's programs needs a component of its own, from "
                         "#SBATCH hetjob; or write a role for each");
        continue;
      }
      for (const size_t group : groups) {
        Options own = options;
        found[group] = {fmt::format("group{}", group), group,
                        read_step(allocation[group], own, script), &step, program};
        add_srun_options(result.srun, own, script);
      }
    }
  }
  if (found.empty() && launch.steps.empty()) found[0] = {.resources = without_step(allocation[0])};
  if (found.empty()) {
    found[0] = {"", 0, allocation[0], &launch.steps[0], &launch.steps[0].parts.back()};
  }
  for (size_t group = 0; group < allocation.size(); ++group) {
    if (found.contains(group)) {
      result.roles.push_back(found[group]);
    } else {
      script.leave_out(allocation[group].where,
                       fmt::format("the job's srun starts nothing in component {}, so that gets no "
                                   "role",
                                   group));
    }
  }
  if (result.roles.size() == 1) result.roles[0].name = "worker";
  if (launch.steps.size() > 1) {
    script.warn(*launch.steps.back().statement,
                "these sruns become one step, whose ranks are numbered through the roles");
  }
  return result;
}

void place_roles(const Roles& roles, std::vector<Options>& header, Node& job, Script& script) {
  using spec::GpuRequest;
  const bool heterogeneous = roles.roles.size() > 1;
  // Most options of the first component hold for the later ones too.
  if (const size_t first = roles.roles[0].component; first != 0) {
    for (const auto& [name, option] : header[0]) {
      if (is_one_of("account comment mail-* qos time", name))
        header[first].try_emplace(name, option);
    }
    header[0] = header[first];
  }
  Node all = map_at(roles.roles[0].resources.where);
  std::optional<GpuRequest> request;
  for (const Role& role : roles.roles) {
    Options& options = &role == roles.roles.data() ? header[0] : header[role.component];
    Node keys = role_for(role.resources, options, heterogeneous, script);
    if (heterogeneous) {
      for (const char* name : {"nodes", "ntasks-per-node", "mem"}) {
        if (const auto option = take(options, name)) {
          script.leave_out(option->where,
                           fmt::format("--{} needs equally many tasks on each node of "
                                       "its component",
                                       name));
        }
      }
      place_role_options(options, header[0], keys, script);
    }
    keys.key = role.name;
    keys.key_location = keys.location;
    all.children.push_back(std::move(keys));
    if (role.resources.gpus.count == 0) continue;
    const GpuRequest own = role.resources.gpu_request;
    if (request && (*request == GpuRequest::gpus_per_task) != (own == GpuRequest::gpus_per_task)) {
      script.leave_out(role.resources.gpus_where, "all roles must ask for GPUs by task, or none");
    }
    if (!request && (own == GpuRequest::gpus_per_node || own == GpuRequest::gpus_per_task)) {
      put(job, "gpu_request", role.resources.gpus_where, enum_name(own));
    }
    request = request.value_or(own);
  }
  put(job, "roles", std::move(all));
}

}  // namespace sgang::import::sbatch
