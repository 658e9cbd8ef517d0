#include "launcher/import/kubernetes/init_containers.h"

#include <algorithm>
#include <span>

#include "base/text.h"
#include "launcher/import/kubernetes/waits.h"

namespace sgang::import {
namespace {

std::span<Node> items_under(Node& map, std::string_view key) {
  const auto found = std::ranges::find(map.children, key, &Node::key);
  return found == map.children.end() ? std::span<Node>() : std::span(found->children);
}

void add_program(Node& keys, const std::string& name, Node program) {
  Node& programs = spec::entry(keys, "node_setup", program.location);
  if (programs.find(name) != nullptr) {
    program.location.refuse("two init containers are named {}", quote(name));
  }
  put_entry(programs, name, std::move(program));
}

// It runs in the allocation of the pods that wait for it.
void make_room(Pods& pods, const Pods& container, Warnings& warnings) {
  const Resources& wanted = container.resources;
  Resources& has = pods.resources;
  if (wanted.gpus.count > has.gpus.count) {
    container.where.refuse(
        "{} asks for more GPUs than the container that trains, whose it would use",
        quote(container.role));
  }
  // Slurm's default may well be more than the little that most of them ask for.
  const bool left_to_slurm = has.mebibytes == 0 && wanted.mebibytes > 0;
  if (!left_to_slurm) has.mebibytes = std::max(has.mebibytes, wanted.mebibytes);
  if (left_to_slurm || wanted.cpus > std::max(has.cpus, 1)) {
    warnings.add(container.where,
                 fmt::format("the resources of {} are ignored: it runs in those of "
                             "the container that trains",
                             quote(container.role)));
  }
}

Node program_of(Pods container) {
  if (container.keys.find("command") == nullptr && container.keys.find("image") == nullptr)
    container.where.refuse("{} needs an image or a command", quote(container.role));
  Node program = std::move(container.keys);
  program.location = container.where;
  std::erase_if(program.children, [](const Node& entry) {
    return entry.kind != Node::Kind::scalar && entry.children.empty();
  });
  if (program.find("image") != nullptr) put(program, "image.writable", container.where, true);
  put(program, "each", container.where, "rank");
  return program;
}

}  // namespace

void add_init_container(Pods& pods, Pods container, const PodContext& context, Warnings& warnings) {
  const std::string name = container.role;
  if (const std::string host = awaited_host(container, context); !host.empty()) {
    return warnings.add(container.where,
                        fmt::format("the init container {} is ignored: it only waits for {}, and "
                                    "here the ranks are started together",
                                    quote(name), host));
  }
  make_room(pods, container, warnings);
  add_program(pods.keys, name, program_of(std::move(container)));
}

void add_initializer(Pods& pods, Pods initializer, Warnings& warnings) {
  const std::string name = initializer.role;
  make_room(pods, initializer, warnings);
  Node own = map_at(initializer.where);
  for (Node& program : remove_entry(initializer.keys, "node_setup").children) {
    const std::string key = name + "-" + program.key;
    add_program(own, key, std::move(program));
  }
  add_program(own, name, program_of(std::move(initializer)));
  for (Node& program : items_under(own, "node_setup")) {
    put(program, "each", program.location, "job");
    // They are another pod's, whatever the others call theirs.
    for (Node& volume : items_under(program, "volumes")) {
      if (volume.find("scratch") != nullptr)
        put(volume, "name", volume.location, name + "-" + volume.find("name")->text);
    }
  }
  for (const Node& program : remove_entry(pods.keys, "node_setup").children)
    add_program(own, program.key, program);
  put(pods.keys, "node_setup", remove_entry(own, "node_setup"));
}

void move_init_containers(Pods& launcher, Pods& workers) {
  if (workers.count == 0) return;
  for (Node& program : remove_entry(launcher.keys, "node_setup").children) {
    bool fills_pod = false;
    bool fills_shared = false;
    for (const Node& volume : items_under(program, "volumes")) {
      if (volume.find("scratch") != nullptr)
        fills_pod = true;
      else if (volume.find("read_only") == nullptr)
        fills_shared = true;
    }
    if (fills_pod && fills_shared) {
      program.location.refuse(
          "{} would have to run in each Worker, for its emptyDir, and only once, for its other "
          "volumes; mount those read-only, or make it two init containers",
          quote(program.key));
    }
    if (!fills_pod) put(program, "each", program.location, "job");
    add_program(workers.keys, "launcher-" + program.key, program);
  }
}

void share_pod_on_node(Node& role) {
  if (role.find("node_setup") == nullptr) return;
  const auto share = [](Node& keys) {
    for (Node& volume : items_under(keys, "volumes")) {
      if (remove_entry(volume, "scratch").kind == Node::Kind::null) continue;
      const Node* const inner = volume.find("sub_path");
      const std::string directory = "emptyDir/" + volume.find("name")->text;
      put(volume, "sub_path", volume.location, inner ? directory + "/" + inner->text : directory);
      put(volume, "path", volume.location, "${SGANG_TMPDIR}");
    }
  };
  share(role);
  for (Node& program : items_under(role, "node_setup")) {
    share(program);
    if (program.find("each")->text == "rank") put(program, "each", program.location, "node");
  }
}

void gather_programs(Node& roles, Node& job) {
  std::vector<Node> lists;
  for (Node& role : roles.children) lists.push_back(remove_entry(role, "node_setup"));
  const bool alike =
      std::ranges::all_of(lists, [&](const Node& list) { return same_value(list, lists[0]); });
  for (size_t i = 0; i < (alike ? 1 : lists.size()); ++i) {
    const std::string& role = roles.children[i].key;
    for (Node& program : lists[i].children) {
      if (!alike) put(program, "role", program.location, role);
      add_program(job, alike ? program.key : role + "-" + program.key, program);
    }
  }
}

}  // namespace sgang::import
