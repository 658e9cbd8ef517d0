#include "launcher/plan/gpus.h"

#include <algorithm>
#include <array>

#include "base/text.h"
#include "launcher/plan/inheritance.h"

namespace sgang::plan {
namespace {

// AMD's runtime applies ROCR's list, and then HIP's or CUDA's to what is left.
constexpr std::array list_names{"HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES",
                                "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL", "ZE_AFFINITY_MASK"};

void number_own_gpus(int first, size_t count, spec::Environment& environment) {
  std::vector<std::string> indexes;
  for (size_t i = 0; i < count; ++i) indexes.push_back(std::to_string(first + i));
  environment["SGANG_GPUS"] = join(indexes, ",");
}

}  // namespace

spec::Environment gpu_lists(const spec::Environment& environment) {
  spec::Environment lists;
  for (const char* name : list_names) {
    if (environment.contains(name)) lists[name] = environment.at(name);
  }
  return lists;
}

std::string changed_gpu_list(const spec::Environment& lists, const spec::Environment& environment) {
  for (const char* name : list_names) {
    if (lists.contains(name) != environment.contains(name) ||
        spec::value_of(lists, name) != spec::value_of(environment, name)) {
      return name;
    }
  }
  return "";
}

std::string gpu_list_name(const spec::Environment& environment, const std::string& chosen) {
  // With that list unset, the process sees every GPU that it may use.
  if (!chosen.empty()) return chosen;
  const auto* const name =
      std::ranges::find_if(list_names, [&](const char* one) { return environment.contains(one); });
  return name == list_names.end() ? "CUDA_VISIBLE_DEVICES" : *name;
}

std::vector<std::string> visible_gpus(const spec::Environment& environment,
                                      const std::string& chosen) {
  const std::string list = spec::value_of(environment, gpu_list_name(environment, chosen));
  // Under --gpu-bind=none Slurm 22.05 sets no list.
  if (gpu_lists(environment).empty() &&
      spec::value_of(environment, "SLURMD_TRES_BIND").ends_with("none")) {
    std::vector<std::string> all(
        to_number<uint8_t>(spec::value_of(environment, "SLURM_GPUS_ON_NODE")).value_or(0));
    for (size_t i = 0; i < all.size(); ++i) all[i] = std::to_string(i);
    return all;
  }
  if (list.empty() || list == "NoDevFiles" || list == "-1") return {};
  std::vector<std::string> devices = split(list, ',');
  std::erase(devices, "");
  return devices;
}

OwnGpus assign_gpus(const Place& place, int wanted, const std::string& chosen,
                    spec::Environment& environment) {
  OwnGpus own{place.local_rank, place.local_size, gpu_list_name(environment, chosen)};
  const std::vector<std::string> devices = visible_gpus(environment, chosen);
  environment.erase("SGANG_GPUS");
  if (devices.empty()) return own;
  const int seen = static_cast<int>(devices.size());
  const int each = std::clamp(wanted != 0 ? wanted : seen / place.local_size, 1, seen);
  const auto slot = to_number<uint16_t>(spec::value_of(environment, gpu_slot_variable));
  own.sharers = std::min(seen / each, slot ? seen : place.local_size);
  own.local_rank = (slot ? *slot : place.local_rank) % (seen / each);
  const auto first = devices.begin() + own.local_rank * each;
  own.devices.assign(first, first + each);
  number_own_gpus(own.local_rank * each, own.devices.size(), environment);
  // Before driver R570 a process can use only the first MIG instance that it is shown.
  if (own.devices[0].starts_with("MIG-")) show_only(own, environment);
  // CUDA would otherwise put the fastest first, and Slurm numbers them by bus.
  environment.try_emplace("CUDA_DEVICE_ORDER", "PCI_BUS_ID");
  return own;
}

void show_only(OwnGpus& own, spec::Environment& environment) {
  environment[own.list] = join(own.devices, ",");
  number_own_gpus(0, own.devices.size(), environment);
  own.local_rank = 0;
  own.sharers = 1;
}

bool picks_gpu_on_node(const spec::JobSpec& job) {
  const bool by_framework = job.framework == spec::Framework::horovod ||
                            job.framework == spec::Framework::lightning || !job.launchers.empty();
  return job.once || (by_framework && job.gpu_request == spec::GpuRequest::automatic);
}

bool binds_gpus_itself(const spec::JobSpec& job, const spec::Role& role) {
  const bool by_task = role.per_node == 0 ? !picks_gpu_on_node(job)
                                          : job.gpu_request == spec::GpuRequest::gpus_per_task;
  const auto binds = [](const spec::SlurmOption& option) {
    return option.name == "gpu-bind" || option.name == "tres-bind";
  };
  return job.confines_gpus && role.gpus.count > 0 && by_task &&
         std::ranges::none_of(job.srun, binds) && std::ranges::none_of(job.slurm, binds);
}

std::optional<size_t> gpu_on_the_node(const spec::Environment& slurms,
                                      const spec::Environment& ranks) {
  const auto list = [](const spec::Environment& environment, const char* name) {
    return split(spec::value_of(environment, name), ',');
  };
  const std::vector<std::string> visible = list(ranks, "CUDA_VISIBLE_DEVICES");
  const auto own = to_number<size_t>(list(ranks, "SGANG_GPUS").front());
  const auto number =
      own && *own < visible.size() ? to_number<size_t>(visible[*own]) : std::nullopt;
  // A joining job's rank runs in its batch step. Any other inherits the batch host's list.
  const std::vector<std::string> given =
      list(slurms, is_task_of_srun(slurms) ? "SLURM_STEP_GPUS" : "SLURM_JOB_GPUS");
  // Slurm numbers a task's GPUs from 0 where cgroups hide the others.
  const bool renumbered =
      std::ranges::any_of(list(slurms, "CUDA_VISIBLE_DEVICES"),
                          [&](const auto& id) { return std::ranges::count(given, id) == 0; });
  return number && renumbered && *number < given.size() && !given[0].empty()
             ? to_number<size_t>(given[*number])
             : number;
}

}  // namespace sgang::plan
