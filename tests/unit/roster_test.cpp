// The membership protocol against a model of its ranks, under random deaths, delays and joins.

#include "launcher/supervisor/core/roster.h"

#include <algorithm>
#include <deque>
#include <set>

#include "base/error.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using supervisor::MemberId;

void invariant(bool holds, const char* what) {
  if (!holds) throw Error("broken invariant: {}", what);
}

class Simulation {
 public:
  explicit Simulation(uint64_t seed)
      : random_(seed), roster_({{"worker", 100}}, 0, random_.below(5)) {
    const int size = random_.between(1, 4);
    quorum_ = random_.between(1, size);
    roster_.set_quorum({quorum_});
    for (int i = 0; i < size; ++i) spawn();
    if (random_.below(2) != 0) return;
    const uint64_t first = roster_.assume_generation();
    for (auto& [id, rank] : ranks_) {
      rank.generation = first;
      rank.inside = rank.asked = true;
      generations_[first].push_back(id);
    }
  }

  void run() {
    for (int i = 0; i < 50; ++i) {
      if (random_.below(8) == 0) {
        disturb();
      } else {
        act(random_.pick(ranks_in_order()), static_cast<int>(random_.below(3)));
      }
    }
    settle();
    while (staying().size() < quorum_) spawn();
    settle();

    const std::vector<MemberId> wanted = staying();
    invariant(generations_[roster_.generation()] == wanted,
              "all who stay end in the last generation");
    for (const MemberId id : wanted) {
      invariant(ranks_[id].inside && ranks_[id].generation == roster_.generation(),
                "they work in it");
    }
  }

 private:
  struct Rank {
    bool alive = true;
    bool retiring = false;
    bool asked = false;
    bool inside = false;
    bool regroup = false;
    bool confirmed = false;
    uint64_t generation = 0;
    int slot = 0;
    protocol::MemberList list;
    // In order, as on a socket, and delayed for any time.
    std::deque<protocol::Message> up;
    std::deque<protocol::Message> down;
  };

  std::vector<MemberId> ranks_in_order() const {
    std::vector<MemberId> ids;
    for (const auto& [id, rank] : ranks_) ids.push_back(id);
    return ids;
  }
  std::vector<MemberId> staying() const {
    std::vector<MemberId> ids = ranks_in_order();
    std::erase_if(ids, [&](MemberId id) { return !ranks_.at(id).alive || ranks_.at(id).retiring; });
    return ids;
  }

  void spawn() {
    const MemberId id = ranks_.size() + 1;
    int slot = 0;
    while (!slots_.insert(slot).second) ++slot;
    ranks_[id].slot = slot;
    roster_.add(id, slot);
  }

  void disturb() {
    const MemberId id = random_.pick(ranks_in_order());
    Rank& rank = ranks_[id];
    const size_t kind = random_.below(4);
    if (kind == 0) spawn();
    if (!rank.alive) return;
    if (kind == 1) die(rank);
    if (kind == 2 && rank.inside) leave(rank, "a link failed");
    if (kind == 3) {
      rank.retiring = true;
      roster_.retire(id);
      post();
    }
  }

  static void die(Rank& rank) {
    rank.alive = rank.inside = false;
    rank.up.emplace_back(protocol::Exited{});
  }

  // The address says which generation it was made after, so that a stale one can be told.
  static void leave(Rank& rank, const char* cause) {
    rank.inside = rank.regroup = false;
    rank.asked = true;
    rank.up.emplace_back(protocol::Ready{std::to_string(rank.generation), cause});
  }

  // True if anything happened.
  bool act(MemberId id, int what) {
    Rank& rank = ranks_[id];
    if (what == 0) return work(rank);
    auto& queue = what == 1 ? rank.up : rank.down;
    if (queue.empty()) return false;
    const protocol::Message message = std::move(queue.front());
    queue.pop_front();
    what == 1 ? report(id, message) : obey(rank, message);
    return true;
  }

  bool work(Rank& rank) {
    if (rank.alive && !rank.asked) return leave(rank, ""), true;
    if (!rank.inside) return false;
    // A step needs every member.
    const std::vector<MemberId>& members = generations_[rank.generation];
    const auto at_work = [&](MemberId id) {
      return ranks_[id].inside && ranks_[id].generation == rank.generation;
    };
    if (!std::ranges::all_of(members, at_work)) return false;
    if (!std::exchange(rank.confirmed, true)) {
      rank.up.emplace_back(protocol::Joined{rank.generation});
      holders_ = members;
      return true;
    }
    if (std::ranges::none_of(members, [&](MemberId id) { return ranks_[id].regroup; }))
      return false;
    for (const MemberId id : members) {
      if (!std::exchange(ranks_[id].confirmed, true))
        ranks_[id].up.emplace_back(protocol::Joined{rank.generation});
      leave(ranks_[id], "");
    }
    return true;
  }

  void report(MemberId id, const protocol::Message& message) {
    if (const auto* ready = std::get_if<protocol::Ready>(&message)) {
      roster_.ready(id, *ready);
    } else if (std::holds_alternative<protocol::Joined>(message)) {
      roster_.confirm(id);
    } else {
      known_dead_.insert(id);
      slots_.erase(ranks_[id].slot);
      roster_.lose(id, "died");
    }
    post();
  }

  static void obey(Rank& rank, const protocol::Message& message) {
    if (!rank.alive) return;
    if (const auto* issue = std::get_if<protocol::Issue>(&message)) {
      invariant(!rank.inside && issue->generation > rank.generation, "generations only advance");
      rank.generation = issue->generation;
      rank.inside = true;
      rank.confirmed = false;
    } else if (const auto* abort = std::get_if<protocol::Abort>(&message)) {
      if (rank.inside && abort->generation == rank.generation) leave(rank, "aborted");
    } else if (const auto* regroup = std::get_if<protocol::Regroup>(&message)) {
      rank.regroup |= rank.inside && regroup->generation == rank.generation;
    } else {
      invariant(rank.retiring && !rank.inside,
                "only a retiring rank is dismissed, between generations");
      die(rank);
    }
  }

  void post() {
    for (auto& [to, slot, shared] : roster_.take_messages()) {
      protocol::Message message = *shared;
      if (const auto* issue = std::get_if<protocol::Issue>(&message)) check(to, *issue);
      if (std::holds_alternative<protocol::Dismiss>(message)) check_dismissal(to);
      invariant(slot == ranks_[to].slot, "a message names its receiver's slot");
      ranks_[to].down.push_back(std::move(message));
    }
    size_t joined = 0;
    size_t with_state = 0;
    for (const auto& [id, rank] : ranks_) {
      joined += roster_.has_joined(id) ? 1 : 0;
      with_state += roster_.has_state(id) ? 1 : 0;
    }
    invariant(roster_.joined() == joined && roster_.with_state() == with_state,
              "the counts are true");
  }

  void check(MemberId to, const protocol::Issue& issue) {
    protocol::MemberList& list = ranks_[to].list;
    list.apply(issue);
    invariant(list.members()[issue.rank].id == to, "a member is listed at the rank it is told");
    for (const auto& [rank, bytes] : issue.addresses) {
      invariant(bytes == std::to_string(ranks_[list.members()[rank].id].generation),
                "addresses are fresh");
    }
    std::vector<MemberId> ids;
    for (const protocol::ListedMember& member : list.members()) ids.push_back(member.id);
    std::ranges::sort(ids);
    const auto [known, added] = generations_.emplace(issue.generation, ids);
    invariant(known->second == ids, "a number stands for one set of members");
    if (!added) return;
    invariant(ids.size() >= quorum_, "a generation has its quorum");
    for (const auto& [id, rank] : ranks_) {
      invariant(!rank.inside, "no rank is at work when a generation is issued");
      const bool left_out = std::ranges::count(ids, id) == 0;
      invariant(!left_out || rank.generation == 0 || !rank.alive || rank.retiring,
                "no survivor is left out");
    }
    for (const MemberId id : ids)
      invariant(!known_dead_.contains(id), "no member is known to be dead");
  }

  void check_dismissal(MemberId id) {
    if (std::erase(holders_, id) == 0) return;
    const auto keeps = [&](MemberId other) {
      return !known_dead_.contains(other) && !ranks_[other].retiring;
    };
    invariant(std::ranges::any_of(holders_, keeps),
              "the last rank with the state is not dismissed");
  }

  void settle() {
    for (int rounds = 0;; ++rounds) {
      invariant(rounds < 200, "it comes to rest");
      bool moved = false;
      for (const MemberId id : ranks_in_order()) {
        for (int what = 0; what < 3; ++what) moved |= act(id, what);
      }
      if (!moved) return;
    }
  }

  Random random_;
  supervisor::Roster roster_;
  size_t quorum_ = 1;
  std::map<MemberId, Rank> ranks_;
  std::map<uint64_t, std::vector<MemberId>> generations_;
  std::vector<MemberId> holders_;  // of the newest state
  std::set<MemberId> known_dead_;
  std::set<int> slots_;  // of the members that are not known to be dead
};

}  // namespace

TEST_CASE("membership keeps its invariants under any schedule") {
#if defined(SGANG_SANITIZED)
  constexpr uint64_t schedules = 1000;
#else
  constexpr uint64_t schedules = 30'000;
#endif
  for (uint64_t seed = 0; seed < schedules; ++seed) {
    CAPTURE(seed);
    REQUIRE_NOTHROW(Simulation(seed).run());
  }
}

}  // namespace sgang::test
