#pragma once

// The cluster's nodes, and the TCP connections between agents and their supervisor.

#include <deque>

#include "launcher/supervisor/core/events.h"
#include "scheduler.h"

namespace sgang::simulation {

struct World;
class Agent;
class Keeper;
using supervisor::SharedMessage;

// Where the user's commands and slurmctld run. Nothing happens to it.
inline constexpr int login_node = -1;

struct Node {
  std::string name;
  bool dead = false;
  bool cut = false;
  Ms last_cut = -1;  // the latest moment at which it was
};

// One connection. Each way delivers in order, and waits while a node is cut off.
class Link {
 public:
  Link(World& world, Agent& agent, Keeper& keeper, supervisor::AgentId id)
      : world_(world), agent_(agent), keeper_(keeper), id_(id) {}

  supervisor::AgentId id() const { return id_; }
  // Null closes it.
  void to_supervisor(SharedMessage message);
  void to_agent(SharedMessage message);
  // The supervisor's end is gone, and what is on its way there is lost.
  void close_at_supervisor();
  // Delivers what has been waiting for the network, or for a supervisor to accept it.
  void resume();

  bool accepted = false;

 private:
  struct Way {
    std::vector<SharedMessage> messages;
    size_t delivered = 0;
    int stalled = 0;

    SharedMessage pop() { return std::move(messages[delivered++]); }
  };

  bool passes() const;
  void deliver_to_supervisor();
  void deliver_to_agent();

  World& world_;
  Agent& agent_;
  Keeper& keeper_;
  supervisor::AgentId id_;
  Way up_;
  Way down_;
  bool closed_at_supervisor_ = false;
};

class Network {
 public:
  Network(World& world, int nodes);

  const Node& operator[](int node) const { return nodes_[node]; }
  int size() const { return static_cast<int>(nodes_.size()); }
  static int number_of(const std::string& name) { return name.back() - '0'; }
  bool up(int node) const { return node == login_node || !(nodes_[node].dead || nodes_[node].cut); }
  bool joins(int one, int other) const;
  bool was_cut_since(int node, Ms time) const;

  Link& connect(Agent& agent, Keeper& keeper);
  void kill(int node);
  void boot(int node) { nodes_[node].dead = false; }
  void cut(int node, Ms duration);

 private:
  World& world_;
  std::vector<Node> nodes_;
  std::deque<Link> links_;
};

}  // namespace sgang::simulation
