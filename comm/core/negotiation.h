#pragma once

#include <functional>

#include "comm/core/communicator.h"
#include "comm/core/control_channel.h"
#include "comm/core/matcher.h"

namespace sgang::comm {

struct StallOptions {
  // An operation that waits for a rank is reported this often; never, if it is zero.
  Duration warning = 60s;
  // After this long it breaks the generation; never, if it is zero.
  Duration limit{};
  // By default it logs.
  std::function<void(const std::string&)> report;
};

// One rank's side of the exchange in which requests go to rank 0, the coordinator, and come back
// as matches in one order for all. Not thread-safe. Its calls throw Broken when a rank that is
// needed has gone or failed.
class Negotiation {
 public:
  Negotiation(ControlChannel& channel, const Generation& generation, int rank, StallOptions stalls);

  // A collective on the communicator, which tells the ranks each other's channels.
  void connect(Communicator& communicator);
  bool connected() const { return connected_; }
  bool coordinates() const { return rank_ == 0; }
  // Whether it has coordinated an operation that it had no part in.
  bool serves_others() const { return serves_others_; }

  void request(std::vector<NamedRequest> requests);
  // The next batch of this rank's matches, if there is one. It must be run before the next call.
  std::vector<Match> next();
  // For when next() has given nothing for a while: looks for lost ranks and stalls.
  // `expects` tells whether this rank has a request that is not matched. False if next() has
  // something after all.
  bool watch(bool expects);
  // Whether the coordinator has a request that is not matched.
  bool waiting() const { return matcher_.waiting(); }
  // Whether any other rank is still there, as the coordinator sees it.
  bool has_company();
  // From now on the coordinator counts itself as lost.
  void retire() { retired_ = true; }
  // Tells the others, so that none waits for this rank.
  void fail(const std::string& cause);

 private:
  bool receive();
  void add(int rank, std::vector<NamedRequest> requests);
  void flush(Duration longest);
  void check_stalls();

  ControlChannel& channel_;
  Generation generation_;  // with the addresses of the channels
  int rank_;
  StallOptions stalls_;
  Matcher matcher_;
  std::deque<std::vector<Match>> batches_;
  std::optional<Broken> failure_;  // heard of; it comes after the batches before it
  // The communicator may use these until it is destroyed.
  std::vector<int64_t> address_sizes_;
  std::vector<char> addresses_;
  Clock::time_point next_stall_check_;
  bool connected_ = false;
  bool serves_others_ = false;
  bool retired_ = false;
};

}  // namespace sgang::comm
