#include "comm/ucx/links.h"

#include <algorithm>
#include <cstring>

#include "comm/core/address_book.h"
#include "comm/ucx/errors.h"
#include "comm/ucx/ports.h"

namespace sgang::comm::ucx {
namespace {

// A tag is the sender, the lane and the signature. Between two ranks UCX keeps messages in order.
constexpr int sender_shift = signature_bits + 2;
constexpr ucp_tag_t signature_mask = (ucp_tag_t{1} << signature_bits) - 1;

ucp_tag_t make_tag(int sender, Lane lane, Signature signature = {}) {
  return static_cast<ucp_tag_t>(sender) << sender_shift |
         static_cast<ucp_tag_t>(lane) << signature_bits | static_cast<ucp_tag_t>(signature);
}

MemoryAddress memory_in(const std::string& address) {
  MemoryAddress memory;
  if (address.size() <= sizeof memory) throw Error("a peer's address is not one of UCX's");
  std::memcpy(&memory, address.data(), sizeof memory);
  return memory;
}

}  // namespace

Links::Links(const Context& context, const std::string& host) : memory_(host), worker_(context) {}

std::string Links::address() const {
  return std::string(reinterpret_cast<const char*>(&memory_.address()), sizeof(MemoryAddress)) +
         own_ports() + '\0' + worker_.address();
}

uint64_t Links::host_in(const std::string& address) { return memory_in(address).host; }

void Links::connect(const Generation& generation, int rank) {
  const std::vector<Member>& members = generation.members;
  std::vector<uint64_t> hosts;
  int near = 0;
  for (const Member& member : members) {
    hosts.push_back(member.host);
    places_.push_back(member.host == members[rank].host ? near++ : -1);
  }
  generation_ = &generation;
  rank_ = rank;
  topology_.emplace(hosts);
  has_network_ = topology_->hosts().size() > 1;
  memory_.set_peers(near, place(rank));
  worker_.set_peers(members.size());
  known_.assign(members.size(), false);
  unknown_ = members.size();
  for (int peer = 0; peer < topology_->size(); ++peer) {
    if (peer == rank) {
      set_address(peer, address());
    } else if (!members[peer].address.empty()) {
      set_address(peer, members[peer].address);
    }
  }
  if (!has_network_) return;
  require_locked_memory();
  listen();
}

void Links::set_address(int peer, const std::string& address) {
  const MemoryAddress memory = memory_in(address);
  if (place(peer) >= 0) {
    memory_.set_address(place(peer), memory);
  } else {
    const size_t end = address.find('\0', sizeof memory);
    if (end > sizeof memory) ports_[peer] = address.substr(sizeof memory, end - sizeof memory);
    worker_.set_address(peer, address.substr(end + 1));
  }
  known_[peer] = true;
  --unknown_;
}

void Links::look_up(std::vector<int> peers) {
  std::erase_if(peers, [this](int peer) { return knows(peer); });
  std::ranges::sort(peers);
  peers.erase(std::ranges::unique(peers).begin(), peers.end());
  const std::vector<std::string> addresses = addresses_of(*generation_, peers);
  for (size_t i = 0; i < peers.size(); ++i) set_address(peers[i], addresses[i]);
}

Request Links::send(int peer, Lane lane, Signature signature, const void* data, size_t bytes) {
  return worker_.send(peer, make_tag(rank_, lane, signature), data, bytes);
}

Request Links::receive(int peer, Lane lane, void* data, size_t bytes) {
  worker_.connect(peer);
  return worker_.receive(make_tag(peer, lane), ~signature_mask, data, bytes);
}

Signature Links::signature_in(ucp_tag_t tag) { return Signature{tag & signature_mask}; }

const char* Links::trouble(int peer) {
  if (place(peer) >= 0) return memory_.alive(place(peer)) ? nullptr : "it has gone";
  require_locked_memory();
  worker_.watch(peer);
  return worker_.health(peer) == UCS_OK ? nullptr : ucs_status_string(worker_.health(peer));
}

std::string Links::route(int peer) const {
  const auto theirs = ports_.find(peer);
  if (theirs == ports_.end() || own_ports().empty()) return "";
  return fmt::format(" between {} and {}", own_ports(), theirs->second);
}

void Links::sleep(Duration longest) {
  // Peers do not fence between writing and looking for a sleeper, which would cost every message.
  // So the caller looks once more after it has said that it will sleep.
  if (topology_->beside(rank_).size() > 1 && memory_.prepare_to_sleep()) return;
  worker_.sleep(longest, memory_.bell(), has_network_);
}

void Links::listen() {
  hearing_ = worker_.receive(make_tag(0, Lane::control), ucp_tag_t{3} << signature_bits, &heard_,
                             sizeof heard_);
}

void Links::tell(int peer, Note note) {
  note.sender = rank_;
  if (place(peer) >= 0) {
    memory_.push(place(peer), Lane::control, {},
                 {reinterpret_cast<const char*>(&note), sizeof note});
    return;
  }
  while (!telling_.empty() && telling_.front().status() != UCS_INPROGRESS) {
    telling_.pop_front();
    told_.pop_front();
  }
  telling_.push_back(send(peer, Lane::control, {}, &told_.emplace_back(note), sizeof note));
}

std::optional<Note> Links::hear() {
  Note note;
  for (const int peer : topology_->beside(rank_)) {
    if (const auto fragment = memory_.peek(place(peer), Lane::control)) {
      std::memcpy(&note, fragment->bytes.data(), sizeof note);
      memory_.pop(place(peer), Lane::control);
      return note;
    }
  }
  if (!has_network_ || hearing_.status() != UCS_OK) return std::nullopt;
  note = heard_;
  listen();
  if (note.kind == Note::Kind::lost || note.kind == Note::Kind::disagreed) {
    leaving_.insert(note.sender);
  }
  return note;
}

void Links::progress_until(const std::function<bool()>& done, Duration longest) {
  const auto deadline = Clock::now() + longest;
  while (!done() && Clock::now() < deadline) {
    if (!worker_.progress()) worker_.sleep(1ms, -1, true);
  }
}

// To have sent the note is not enough. Closing a socket with data unread resets it, which drops
// what the kernel had yet to send, and the peer would blame this rank.
void Links::take_leave(const std::vector<int>& peers, const Note& why, Duration longest) {
  for (const int peer : peers) tell(peer, why);
  if (!has_network_) return;
  const auto has_heard = [&](int peer) {
    return place(peer) >= 0 || leaving_.contains(peer) || worker_.health(peer) != UCS_OK;
  };
  const auto is_sent = [](const Request& request) { return request.status() != UCS_INPROGRESS; };
  progress_until(
      [&] {
        while (hear()) {
        }
        return std::ranges::all_of(peers, has_heard) && std::ranges::all_of(telling_, is_sent);
      },
      longest);
}

void Links::flush(Duration longest) {
  if (!has_network_) return;
  const Request flushing = worker_.flush();
  progress_until([&] { return flushing.status() != UCS_INPROGRESS; }, longest);
}

}  // namespace sgang::comm::ucx
