#include "launcher/report/usage.h"

#include "launcher/report/figures.h"
#include "launcher/report/job.h"

namespace sgang::report {
namespace {

Json gpu_usage(int allocated, const std::vector<store::GpuStatus>& gpus) {
  Json devices = Json::array();
  double utilization = 0;
  int measured = 0;
  uint64_t used = 0;
  uint64_t total = 0;
  for (const store::GpuStatus& gpu : gpus) {
    devices.push_back(to_json(gpu));
    utilization += gpu.utilization.value_or(0);
    measured += gpu.utilization ? 1 : 0;
    used += gpu.memory_used;
    total += gpu.memory_total;
  }
  return {{"allocated", allocated},
          {"utilization", measured > 0 ? Json(utilization / measured) : Json()},
          {"memory_used", total > 0 ? Json(used) : Json()},
          {"memory_total", total > 0 ? Json(total) : Json()},
          {"devices", devices}};
}

std::vector<store::GpuStatus> gpus_in_use(const store::Status& status) {
  return status.state == store::State::Running ? status.gpus : std::vector<store::GpuStatus>();
}

}  // namespace

Json usage_by_job(const std::vector<queue::Observed>& jobs) {
  Json rows = Json::array();
  for (const auto& [record, status] : jobs) {
    const spec::JobSpec job = record.submission().job;
    Resources allocated;
    Json nodes = Json::array();
    for (const auto& [node, resources] : held(job, status)) {
      nodes.push_back(node);
      allocated.cpus += resources.cpus;
      allocated.gpus += resources.gpus;
    }
    Json gpus{{"requested", requested(job).gpus}};
    gpus.update(gpu_usage(allocated.gpus, gpus_in_use(status)));
    const bool running = status.state == store::State::Running;
    rows.push_back({{"name", record.name()},
                    {"state", store::name_of(status.state)},
                    {"submitted", format_utc(record.submitted_ms())},
                    {"nodes", nodes},
                    {"cpus", {{"requested", requested(job).cpus}, {"allocated", allocated.cpus}}},
                    {"gpus", gpus},
                    {"samples_per_second", running ? status.samples_per_second : std::nullopt}});
  }
  return rows;
}

Json usage_by_node(const std::vector<slurm::Node>& nodes,
                   const std::vector<queue::Observed>& jobs) {
  std::map<std::string, std::vector<std::string>> names;
  std::map<std::string, std::vector<store::GpuStatus>> devices;
  for (const auto& [record, status] : jobs) {
    for (const auto& [node, resources] : held(record.submission().job, status)) {
      names[node].push_back(record.name());
    }
    for (const store::GpuStatus& gpu : gpus_in_use(status)) devices[gpu.node].push_back(gpu);
  }
  Json rows = Json::array();
  for (const slurm::Node& node : nodes) {
    Json gpus{{"total", node.gpus.count}, {"types", node.gpus.types}};
    gpus.update(gpu_usage(node.gpus_allocated, devices[node.name]));
    rows.push_back(
        {{"name", node.name},
         {"state", node.state},
         {"partitions", node.partitions},
         {"cpus", {{"total", node.cpus}, {"allocated", node.cpus_allocated}}},
         {"memory",
          {{"total", node.memory_mib << 20}, {"allocated", node.memory_allocated_mib << 20}}},
         {"gpus", gpus},
         {"jobs", names[node.name]}});
  }
  return rows;
}

}  // namespace sgang::report
