#pragma once

#include "launcher/rank/rescue/checkpoints.h"
#include "launcher/rank/rescue/meetings.h"

namespace sgang::rank::rescue {

Json request_of(std::string_view name, const Label& label);

// The rescued state of a launch, as one agent serves it. The first agent that can be reached holds
// the meetings, makes the choices and publishes the checkpoints. Any thread may call it.
//
// Each request carries the fields of its sender's Label. From another agent:
//
//   notes     a partner's notes follow on the same connection, and have no answer
//   put       a partner's copy
//   get       a part of a Choice
//   write     parts of a Choice, into a checkpoint
//   holdings  what is here; with `settled`, once the programs have handed over all that they will
//   offer, meet, quit, save      for the first agent, as from a rank
class Store {
 public:
  // What the store needs of its agent.
  struct Host {
    std::function<void(protocol::Message)> tell;                     // the supervisor
    std::function<std::shared_ptr<Bytes>(uint64_t)> reserve_memory;  // throws Error
    std::function<void(const Connection&)> await_settled;
  };

  Store(const spec::Submission& submission, fs::path checkpoint_directory, const Peers& peers,
        Host host);

  Memory& memory() { return memory_; }
  // Throws Error.
  void serve_agent(Connection& caller, const Json& request);
  // `header` has its kind, mark and updates, and whether it is pinned. For a note of this agent's
  // `own` ranks, returns what the partner is to be sent.
  std::string take_note(Connection& caller, const Json& header, Label who, bool own);
  // A rank's request, other than those of its line.
  void serve_rank(Connection& caller, const Json& request);

  enum class Saving : uint8_t {
    now,
    at_stop,        // once every program has handed its state over
    last,           // the same, and every agent asks for it before it leaves
    after_success,  // the same, for a script that asked for checkpoints
  };
  // Has the newest whole state written. Returns why that failed, if it did.
  std::optional<std::string> have_saved(Saving when) const;
  void quit(const Label& who) const;
  void choose_offer(const Label& who, std::optional<int> number);

 private:
  Json ask_first(const Connection& caller, Json request) const;
  Json meet(const Connection& caller, const Json& request);
  Offer offer(const Label& who, int number);
  Offer known_offer(const Connection& caller, const Json& request);
  void fetch(Connection& caller, const Json& request);
  std::shared_ptr<Bytes> allocate(const Label& label);
  void take_copy(Connection& caller, const Json& request);

  std::vector<Holdings> all_holdings(bool settled) const;
  void save(const std::vector<Holdings>& held, uint64_t below_loop, bool only_if_asked);

  const Peers& peers_;
  Host host_;
  Memory memory_;
  Meetings meetings_;
  Checkpoints checkpoints_;

  using Loop = std::pair<int, uint64_t>;  // in an attempt
  std::mutex choosing_;
  std::pair<Loop, std::vector<Offer>> offers_{{-1, 0}, {}};
  bool offers_have_disk_ = false;
  std::mutex mutex_;
  std::map<std::pair<Loop, int>, Offer> known_offers_;
  std::mutex saving_;
  std::optional<std::string> failure_;  // of the last save
  bool saved_last_ = false;
};

}  // namespace sgang::rank::rescue
