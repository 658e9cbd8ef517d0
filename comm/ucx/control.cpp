#include "comm/ucx/control.h"

#include <algorithm>
#include <cstring>
#include <deque>

#include "comm/ucx/links.h"

namespace sgang::comm::ucx {
namespace {

// A message goes in fragments, each of which has in its signature its length and whether it is the
// last.
class LinksChannel final : public ControlChannel {
 public:
  LinksChannel(const Context& context, const std::string& host) : links_(context, host) {}

  ~LinksChannel() override {
    if (!peers_.empty()) links_.flush(100ms);
  }

  std::string address() const override { return links_.address(); }

  void connect(const Generation& generation, int rank) override {
    // The communicator's back end may not have needed the hosts.
    generation_ = generation;
    for (Member& member : generation_.members) member.host = Links::host_in(member.address);
    links_.connect(generation_, rank);
    const size_t size = generation.members.size();
    queues_.resize(size);
    requests_.resize(size);
    for (int peer = 0; std::cmp_less(peer, size); ++peer) {
      if ((peer == 0) == (rank == 0)) continue;
      peers_.push_back(peer);
      if (links_.place(peer) < 0) listen(peer);
    }
  }

  void send(int peer, std::string_view bytes) override {
    do {
      const std::string_view fragment = bytes.substr(0, fragment_bytes);
      bytes.remove_prefix(fragment.size());
      queues_[peer].outgoing.push_back({std::string(fragment), bytes.empty()});
      ++unsent_;
    } while (!bytes.empty());
    push(peer);
  }

  bool sending() override {
    if (unsent_ == 0) return false;
    links_.progress();
    for (const int peer : peers_) push(peer);
    return unsent_ > 0;
  }

  std::optional<Received> receive() override {
    while (links_.progress()) {
    }
    // It goes on where it stopped, so that no peer waits behind a busy one.
    for (size_t tried = 0; tried < peers_.size(); ++tried) {
      const int peer = peers_[next_++ % peers_.size()];
      if (pull(peer)) return Received{peer, std::exchange(queues_[peer].partial, {})};
    }
    return std::nullopt;
  }

  const char* trouble(int peer) override { return links_.trouble(peer); }
  void sleep(Duration longest) override { links_.sleep(longest); }
  void wake() override { links_.worker().wake(); }

 private:
  static constexpr size_t fragment_bytes = size_t{8} << 10;
  static constexpr Lane lane = Lane::pairwise;

  struct Fragment {
    std::string bytes;
    bool last = false;

    Signature signature() const { return Signature{bytes.size() << 1 | (last ? 1 : 0)}; }
  };
  struct Queues {
    std::deque<Fragment> outgoing;
    std::string incoming;  // where the network puts a fragment
    std::string partial;
  };
  struct Requests {
    std::optional<Request> sending;
    Request receiving;
  };

  void listen(int peer) {
    std::string& incoming = queues_[peer].incoming;
    incoming.resize(fragment_bytes);
    requests_[peer].receiving = links_.receive(peer, lane, incoming.data(), incoming.size());
  }

  // True once the fragment has left, or never will.
  bool push(int peer, const Fragment& fragment) {
    if (const int place = links_.place(peer); place >= 0) {
      return links_.memory().push(place, lane, fragment.signature(), fragment.bytes) ||
             trouble(peer) != nullptr;
    }
    std::optional<Request>& request = requests_[peer].sending;
    if (!request) {
      request = links_.send(peer, lane, fragment.signature(), fragment.bytes.data(),
                            fragment.bytes.size());
    }
    if (request->status() == UCS_INPROGRESS) return false;
    request.reset();
    return true;
  }

  void push(int peer) {
    for (auto& outgoing = queues_[peer].outgoing; !outgoing.empty() && push(peer, outgoing.front());
         --unsent_) {
      outgoing.pop_front();
    }
  }

  // True if a message from the peer is whole.
  bool pull(int peer) {
    Queues& queues = queues_[peer];
    for (const int place = links_.place(peer);;) {
      uint64_t signature = 0;
      if (place >= 0) {
        const auto fragment = links_.memory().peek(place, lane);
        if (!fragment) return false;
        signature = static_cast<uint64_t>(fragment->signature);
        queues.partial.append(fragment->bytes.data(), fragment->bytes.size());
        links_.memory().pop(place, lane);
      } else {
        const Request& request = requests_[peer].receiving;
        if (request.status() != UCS_OK) return false;
        signature = static_cast<uint64_t>(Links::signature_in(request.sender_tag()));
        queues.partial.append(queues.incoming, 0, signature >> 1);
        listen(peer);
      }
      if ((signature & 1) != 0) return true;
    }
  }

  Generation generation_;
  // The worker may use the queues until it has gone, and the requests use the worker.
  std::deque<Queues> queues_;
  Links links_;
  std::deque<Requests> requests_;
  std::vector<int> peers_;
  size_t next_ = 0;
  size_t unsent_ = 0;
};

}  // namespace
}  // namespace sgang::comm::ucx

namespace sgang::comm {

std::function<std::unique_ptr<ControlChannel>()> ucx_control_channels(std::string host) {
  return [host = std::move(host), context = std::make_shared<ucx::Context>()] {
    if (!*context) *context = ucx::make_context();
    return std::make_unique<ucx::LinksChannel>(*context, host);
  };
}

}  // namespace sgang::comm
