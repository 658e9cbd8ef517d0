#include "launcher/import/kubeflow/elastic.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/import/kubernetes/pod_names.h"

namespace sgang::import {
namespace {

bool asks_for_its_role(const Node& node) {
  return node.text.find("${SGANG_ROLE") != std::string::npos ||
         std::ranges::any_of(node.children, asks_for_its_role);
}

// A range is one role's, so a Master has to be as one more Worker. `roles` has it first.
bool merge_master(const std::string& job, std::vector<Pods>& roles) {
  if (roles.size() == 1) return true;
  const Pods& master = roles[0];
  // Under Always the master would decide when the job ends.
  if (master.resources != roles[1].resources || !same_value(master.keys, roles[1].keys) ||
      asks_for_its_role(master.keys) || master.keys.find("restart")->text == "always") {
    return false;
  }
  replace_pod_names(job, roles, "${MASTER_ADDR}");
  roles.erase(roles.begin());
  ++roles[0].count;
  return true;
}

void read_range(JobReader& reader, Object& policy, std::vector<Pods>& roles) {
  const auto least = policy.take("minReplicas");
  const auto most = policy.take("maxReplicas");
  if (!least && !most) return;
  std::erase_if(roles, [](const Pods& pods) { return pods.count == 0; });
  std::ranges::sort(roles, {}, &Pods::role);
  int count = 0;
  for (const Pods& pods : roles) count += pods.count;
  // Either alone stands for both.
  int low = (least ? least : most)->count(1, most_pods);
  int high = (most ? most : least)->count(low, most_pods);
  if (count < low || count > high) {
    policy.where().refuse("the job has {}, and elasticPolicy allows {} to {}",
                          counted(count, "replica"), low, high);
  }
  if (low == high) return;
  const auto keep_size = [&](std::string_view why) {
    reader.warnings().add(
        policy.where(),
        fmt::format("minReplicas and maxReplicas are ignored: {}, so the job keeps its {}", why,
                    counted(count, "replica")));
  };
  // torchrun's own option wins over the operator's variable.
  if (const auto launcher = roles[0].launcher()) {
    if (launcher->most_nodes != 0) {
      low = std::max(low, launcher->least_nodes);
      high = std::min(high, launcher->most_nodes);
    }
    if (launcher->nodes != 0 || low >= high) return keep_size("the command says how many nodes");
  }
  if (!merge_master(reader.job().find("name")->text, roles))
    return keep_size("the Master's pod is not as a Worker's");
  roles[0].fewest = low;
  roles[0].count = high;
  reader.warnings().add(
      roles[0].where,
      fmt::format("replicas is ignored: the job starts on as many of {} to {} nodes as are free",
                  low, high));
}

}  // namespace

Scope elastic_variables(const std::string& job) {
  Phrase endpoint = Phrase::variable("MASTER_ADDR");
  endpoint.add(":");
  endpoint.add(Phrase::variable("MASTER_PORT"));
  return {{"PET_RDZV_BACKEND", Phrase("c10d")},
          {"PET_RDZV_ENDPOINT", endpoint},
          {"PET_RDZV_ID", Phrase(job)}};
}

void read_elastic_policy(JobReader& reader, Object& policy, std::vector<Pods>& roles) {
  read_range(reader, policy, roles);
  policy.finish({ignored("rdzvBackend rdzvHost rdzvPort rdzvId rdzvConf standalone",
                         "sgang tells the ranks where to meet"),
                 ignored("metrics", "the job takes the nodes that are free when it starts")});
}

}  // namespace sgang::import
