#include "world.h"

namespace sgang::simulation {

bool Link::passes() const { return world_.network.joins(agent_.node(), keeper_.node()); }

void Link::to_supervisor(SharedMessage message) {
  if (closed_at_supervisor_) return;
  up_.messages.push_back(std::move(message));
  world_.clock.after(world_.random.below(4), [this] { deliver_to_supervisor(); });
}

void Link::to_agent(SharedMessage message) {
  down_.messages.push_back(std::move(message));
  world_.clock.after(world_.random.below(4), [this] { deliver_to_agent(); });
}

void Link::close_at_supervisor() {
  if (!std::exchange(closed_at_supervisor_, true)) to_agent(nullptr);
}

void Link::deliver_to_supervisor() {
  if (closed_at_supervisor_) return;
  if (!passes() || !keeper_.has_supervisor()) {
    ++up_.stalled;
    return;
  }
  keeper_.receive(*this, up_.pop());
}

void Link::deliver_to_agent() {
  if (passes()) return agent_.receive(*this, down_.pop());
  ++down_.stalled;
}

void Link::resume() {
  for (; up_.stalled > 0; --up_.stalled)
    world_.clock.after(world_.random.below(200), [this] { deliver_to_supervisor(); });
  for (; down_.stalled > 0; --down_.stalled)
    world_.clock.after(world_.random.below(200), [this] { deliver_to_agent(); });
}

Network::Network(World& world, int nodes) : world_(world) {
  for (int node = 0; node < nodes; ++node) nodes_.push_back({"n" + std::to_string(node)});
}

bool Network::joins(int one, int other) const {
  return one == other ? !nodes_[one].dead : up(one) && up(other);
}

bool Network::was_cut_since(int node, Ms time) const {
  return nodes_[node].cut || nodes_[node].last_cut >= time;
}

Link& Network::connect(Agent& agent, Keeper& keeper) {
  return links_.emplace_back(world_, agent, keeper, links_.size() + 1);
}

void Network::kill(int node) {
  nodes_[node].dead = true;
  for (Keeper& keeper : world_.keepers) {
    if (keeper.node() == node) keeper.kill(true);
  }
  for (Agent& agent : world_.agents) {
    if (agent.node() == node) agent.kill(Death::with_its_node);
  }
  world_.slurm.notice_later(node);
}

void Network::cut(int node, Ms duration) {
  nodes_[node].cut = true;
  world_.clock.after(duration, [this, node] {
    world_.trace("{} is mended", nodes_[node].name);
    nodes_[node].cut = false;
    nodes_[node].last_cut = world_.clock.now();
    for (Link& link : links_) link.resume();
    for (Generation& generation : world_.generations) generation.try_to_complete();
    world_.slurm.node_is_back();
  });
}

}  // namespace sgang::simulation
