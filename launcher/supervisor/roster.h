#pragma once

#include <map>
#include <memory>
#include <utility>
#include <vector>

#include "comm/protocol/messages.h"

namespace sgang::supervisor {

using comm::MemberId;

// The membership protocol, as a pure state machine: it is told what happened, and says what to
// send.
//
// A generation is issued only when no living member is still in the one before. So at most one is
// ever at work, and every survivor's state is there to be compared.
class Roster {
 public:
  struct Letter {
    MemberId to = 0;
    // One generation goes to all its members, and grows with their number.
    std::shared_ptr<const protocol::Message> message;
  };

  explicit Roster(uint64_t last_generation = 0) : generation_(last_generation) {}

  // A process that will ask to join.
  void add(MemberId id, std::string name);
  // Makes everyone added so far a generation, which they form among themselves through PMIx.
  uint64_t assume_generation();
  // A process that was at work under an earlier supervisor, in this generation if it is known.
  void adopt(MemberId id, std::string name, uint64_t generation);

  void ready(MemberId id, std::string address, const std::string& cause);
  void lose(MemberId id, const std::string& reason);
  // Ends the generation without blaming anyone.
  void interrupt(const std::string& reason) { abort(0, reason); }
  // It is dismissed at the next step boundary, once another member has its state.
  void retire(MemberId id);
  // A member has reported that its generation got under way, so all in it have the state.
  void confirm(uint64_t generation);
  // The fewest members to issue a generation to, and the fewest parameter servers among them.
  void set_quorum(size_t members, int servers = 0);
  // No more generations: whoever asks for one is dismissed.
  void close();

  std::vector<Letter> take_letters() { return std::exchange(letters_, {}); }
  uint64_t generation() const { return generation_; }
  // Whether it has been in a generation.
  bool veteran(MemberId id) const;

 private:
  enum class Phase : uint8_t { starting, waiting, working, regrouping, aborting };
  struct Entry {
    std::string name;
    Phase phase = Phase::starting;
    std::string address;
    bool veteran = false;
    bool has_state = false;
    bool retiring = false;
  };

  static bool inside(const Entry& entry) { return entry.phase >= Phase::working; }
  void post(MemberId to, protocol::Message message);
  void abort(MemberId lost, const std::string& reason);
  void advance();
  void dismiss_if(bool (*unwanted)(const Entry&));

  std::map<MemberId, Entry> members_;
  std::vector<Letter> letters_;
  uint64_t generation_;
  size_t quorum_ = 1;
  int servers_ = 0;
  bool closed_ = false;
};

}  // namespace sgang::supervisor
