#pragma once

#include "launcher/command/launchers.h"
#include "launcher/import/kubernetes/catalog.h"
#include "launcher/import/kubernetes/resources.h"
#include "launcher/import/kubernetes/variables.h"

namespace sgang::import {

inline constexpr int most_pods = 100'000;

struct Variable {
  std::string name;
  Node value;  // a job file's
  bool is_secret = false;
};

// The pods of one role, whether a manifest or Arena's flags describe them.
struct Pods {
  std::string role;
  Location where;
  int count = 1;
  Resources resources;
  // The keys of a role that do not depend on its shape: image, command, args, workdir, env,
  // secrets, volumes and restart; and the programs of node_setup that its pods wait for.
  Node keys = map_at({});
  int fewest = 0;  // of an elastic job, for which `count` is the most

  // The first in its command, or else at the start of its args.
  std::optional<spec::Launcher> launcher() const;
  const Location& command_location() const;
  // A later one replaces an earlier, whether that is a secret or not.
  void set_variables(std::vector<Variable> variables);
  void set_variable(const std::string& name, Node value, bool is_secret = false) {
    set_variables({{name, std::move(value), is_secret}});
  }
  // Sets the variable unless it is set already.
  void default_variable(const std::string& name, const std::string& value);
};

// What a pod's template may refer to.
struct PodContext {
  Catalog& catalog;
  const Metadata& job;
  std::string container;  // the name of the one that trains
  Scope operators;        // the variables that the operator would add, over the container's own
};

// What a pod's spec says about more than its role.
struct PodPolicy {
  std::optional<Field> restart;
  std::optional<Field> grace;
  std::optional<Field> deadline;
};

// pod.cpp. Fills in `resources` and `keys`. The init containers named in `informed` see the
// operator's variables too.
PodPolicy read_template(Object pod_template, const PodContext& context, Pods& pods,
                        const Words& informed = {});

// environment.cpp. Returns what $(VAR) stands for in the container's command.
Scope read_environment(Object& container, const Metadata& pod, const PodContext& context,
                       Pods& pods);
Phrase substitute_in(const Field& field, const Scope& scope);

// mounts.cpp
// As an entry of a volume's `files`.
Node file_content(const Node& bytes);

// A pod's volumes, which each of its containers may mount.
class PodVolumes {
 public:
  PodVolumes(Object& pod, Catalog& catalog);
  void read_mounts(Object& container, const Scope& scope, Pods& pods);
  void warn_of_unused(Warnings& warnings) const;

 private:
  std::map<std::string, Node> volumes_;
  std::map<std::string, Location> unused_;
  Words names_;
  size_t mounted_bytes_ = 0;
};

}  // namespace sgang::import
