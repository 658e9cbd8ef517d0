#include "launcher/import/kubeflow/etcd.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/command/shell_words.h"

namespace sgang::import {
namespace {

bool runs_etcd(const Node& container) {
  const Node* const command = container.find("command");
  if (command && !command->children.empty() &&
      spec::program_name(command->children[0].text) == "etcd") {
    return true;
  }
  const Node* const image = container.find("image");
  const std::string name = image ? split(image->text, '/').back() : "";
  return is_one_of("etcd etcd-amd64 etcd-arm64", name.substr(0, name.find_first_of(":@")));
}

// `lead` is what introduces the text: a variable's name, or the argument before it.
void refuse_address_of_etcd(const Node& node, const std::string& lead) {
  const Words words = split(lower(lead + " " + node.text), ' ');
  for (size_t i = 1; i < words.size(); ++i) {
    if (words[i].find(":2379") == std::string::npos) continue;
    if ((words[i - 1] + words[i]).find("rdzv") != std::string::npos) continue;
    node.location.refuse(
        "the program is given an etcd, and the one in these files is not started here; leave that "
        "out, and give the address of one that the nodes can reach");
  }
}

}  // namespace

bool is_etcd(const Node& manifest) {
  const std::string& kind = manifest.find("kind")->text;
  if (kind == "EtcdCluster") return true;
  if (!is_one_of("Pod Deployment StatefulSet ReplicaSet ReplicationController", kind)) return false;
  const Node* const containers =
      find_path(manifest, kind == "Pod" ? "spec.containers" : "spec.template.spec.containers");
  return containers != nullptr && !containers->children.empty() &&
         std::ranges::all_of(containers->children, runs_etcd);
}

void require_no_use_of_etcd(const Pods& pods) {
  const Node* const command = pods.keys.find(pods.keys.find("command") ? "command" : "args");
  std::string line;
  if (command != nullptr) {
    refuse_address_of_etcd(*command, "");
    std::string before;
    for (const Node& word : command->children)
      refuse_address_of_etcd(word, std::exchange(before, word.text));
    line = command->text + join(words_of(*command), " ");
  }
  const Node* const env = pods.keys.find("env");
  // A variable may be there only for torchrun's options.
  if (env == nullptr || line.find("rdzv") != line.npos) return;
  for (const Node& variable : env->children) refuse_address_of_etcd(variable, variable.key);
}

}  // namespace sgang::import
