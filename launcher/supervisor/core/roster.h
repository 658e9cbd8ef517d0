#pragma once

#include <map>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "comm/protocol/member_list.h"

namespace sgang::supervisor {

using comm::MemberId;

// Who must be waiting before a generation is issued.
struct Quorum {
  size_t members = 1;
  int servers = 0;         // parameter servers among them
  bool rank_zero = false;  // the member in slot 0

  bool operator==(const Quorum&) const = default;
};

struct Outgoing {
  MemberId to = 0;
  int slot = 0;  // -1 in the Dismiss for a member that the roster does not know
  // Members that get the same message share it, so that it need be encoded only once.
  std::shared_ptr<const protocol::Message> message;
};

// The membership protocol, as a pure state machine: it is told what happened, and says what to
// send.
//
// A generation is issued only when no living member is still in the one before. So at most one is
// ever at work, and every survivor's state is there to be compared.
//
// A call takes logarithmic time, except that each generation is walked once to issue it, once to
// regroup it and once to abort it.
class Roster {
 public:
  // `roles` are in the order of their slots. An Issue carries up to `addresses_at_once` addresses,
  // and always rank 0's.
  explicit Roster(std::vector<protocol::RoleSize> roles, uint64_t last_generation = 0,
                  size_t addresses_at_once = 64);

  // A process that will ask to join. Two members of one slot must never be waiting together.
  void add(MemberId id, int slot);
  // Makes everyone added so far a generation, which they form among themselves through PMIx.
  uint64_t assume_generation();
  // A process that was in the last generation of an earlier supervisor.
  void adopt(MemberId id, int slot, bool has_state);
  // An address in that generation, which this roster has not issued.
  void learn(const protocol::Addresses& known);

  void ready(MemberId id, const protocol::Ready& ready);
  void fetch(MemberId id, const protocol::Fetch& fetch);
  void lose(MemberId id, const std::string& reason);
  // Ends the generation without blaming anyone.
  void interrupt(const std::string& reason) { abort(0, reason); }
  // It is dismissed when a generation ends at an agreed step, once another member has its state.
  void retire(MemberId id);
  // The member has reported that its generation got under way, so it has the state.
  void confirm(MemberId id);
  void set_quorum(Quorum quorum);
  // No more generations: whoever asks for one is dismissed.
  void close();

  std::vector<Outgoing> take_messages() { return std::exchange(outgoing_, {}); }
  bool has_messages() const { return !outgoing_.empty(); }
  uint64_t generation() const { return generation_; }

  // Whether it has been in a generation, and how many living members have.
  bool has_joined(MemberId id) const;
  size_t joined() const { return counts_.joined; }
  // The same for a generation that got under way.
  bool has_state(MemberId id) const;
  size_t with_state() const { return counts_.with_state; }
  // Whether it has said Ready and has had no answer.
  bool waiting(MemberId id) const;
  size_t waiting_with_state() const { return counts_.waiting_with_state; }

 private:
  enum class Phase : uint8_t { starting, waiting, working, regrouping, aborting };
  struct Entry {
    int slot = 0;
    Phase phase = Phase::starting;
    bool joined = false;
    bool has_state = false;
    bool retiring = false;
    bool has_list = false;  // it was sent the list of the last generation issued
    uint64_t host_key = 0;
    std::string address;  // while it waits

    bool inside() const { return phase >= Phase::working; }
  };
  // How many members are in each condition that a decision depends on.
  struct Counts {
    size_t inside = 0;
    size_t working = 0;
    size_t aborting = 0;
    size_t waiting = 0;
    size_t waiting_newcomers = 0;
    size_t waiting_with_state = 0;
    size_t waiting_servers = 0;
    size_t waiting_in_slot_zero = 0;
    size_t joined = 0;
    size_t joined_retiring = 0;
    size_t with_state = 0;
    size_t staying_with_state = 0;
  };
  struct Host {
    int number = 0;
    uint64_t last_used = 0;  // a generation
    int lowest_rank = -1;    // in that generation
  };
  using Members = std::map<MemberId, Entry>;

  const Entry* find(MemberId id) const;
  void count(const Entry& entry, int sign);
  // Every change to an entry goes through these, which keep the counts true.
  template <typename Change>
  void update(Entry& entry, Change change);
  void insert(MemberId id, Entry entry);
  void erase(Members::iterator member);

  void post(MemberId to, int slot, protocol::Message message);
  void dismiss(Members::iterator member);
  void dismiss_retiring();
  void abort(MemberId lost, const std::string& reason);
  void regroup();
  void advance();
  bool has_quorum() const;
  void issue();
  std::vector<protocol::ListedMember> list_waiting();
  std::vector<int> link_ranks_by_host(const std::vector<protocol::ListedMember>& by_rank);
  std::vector<protocol::Address> addresses_for(int rank, int first_on_host,
                                               const std::vector<int>& next_on_host) const;

  std::vector<protocol::RoleSize> roles_;
  int slots_ = 0;
  int first_server_ = 0;
  size_t addresses_at_once_;
  uint64_t generation_;
  Quorum quorum_;
  bool closed_ = false;
  bool broken_ = false;  // the last generation, so its members may be at different steps

  Members members_;
  Counts counts_;
  std::vector<MemberId> retiring_;  // may also have some that have gone
  std::vector<Outgoing> outgoing_;

  // Of the last generation issued. Its addresses outlast their members' next Ready, since a peer
  // may still be in the last step.
  uint64_t issued_ = 0;
  std::vector<protocol::ListedMember> listed_;  // by slot
  std::vector<std::string> addresses_;          // by rank
  // By a rank whose address learn() has yet to be told.
  std::multimap<int, std::pair<MemberId, protocol::Fetch>> unanswered_;
  std::unordered_map<uint64_t, Host> hosts_;  // by key
  int next_host_ = 0;
};

}  // namespace sgang::supervisor
