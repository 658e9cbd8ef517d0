#include "comm/bootstrap/rendezvous.h"

#include <sys/socket.h>

#include <algorithm>
#include <map>
#include <thread>

#include "base/clock.h"
#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/proof.h"
#include "comm/protocol/sockets.h"

namespace sgang::comm {
namespace {

// The others may still be loading their data.
constexpr Duration rendezvous_time = 30min;
constexpr size_t longest_hello = 1024;
constexpr size_t largest_greeting = size_t{1} << 20;
// The oldest make room for more. A rank that was among them calls again.
constexpr size_t most_strangers = 256;
constexpr size_t nonce_bytes = 16;

// A caller sends a nonce. Rank 0 answers with its own and a proof, the caller with its proof and
// its address, and rank 0, when all have come, with the generation. Nonces and proofs go in Hellos.
std::string proof_by(std::string_view side, const Rendezvous& rendezvous,
                     const std::string& nonces) {
  return protocol::proof_of(rendezvous.secret, fmt::format("{} {}", side, nonces));
}

struct Caller {
  protocol::Channel channel;
  std::string expected_proof;
  bool trusted = false;

  void examine(const protocol::Message& message, const Rendezvous& rendezvous) {
    const auto* const hello = std::get_if<protocol::Hello>(&message);
    if (hello != nullptr && expected_proof.empty()) {
      const std::string nonce = random_hex(nonce_bytes);
      expected_proof = proof_by("caller", rendezvous, hello->secret + nonce);
      channel.send(
          protocol::Hello{.secret = nonce + proof_by("host", rendezvous, hello->secret + nonce)});
      return;
    }
    trusted = hello != nullptr && protocol::equal_in_constant_time(hello->secret, expected_proof);
    if (!trusted) return channel.close();
    channel.set_limit(largest_greeting);
    channel.send(protocol::Beat{});  // The address may be longer than a stranger's messages.
  }
};

void hear(Caller& caller, const Rendezvous& rendezvous, std::map<MemberId, Member>& members) {
  for (const protocol::Message& message : caller.channel.pump()) {
    if (!caller.trusted) {
      if (caller.channel.open()) caller.examine(message, rendezvous);
      continue;
    }
    const auto* const greeting = std::get_if<protocol::Peers>(&message);
    if (greeting == nullptr || greeting->generation.members.size() != 1) continue;
    const Member& member = greeting->generation.members.front();
    if (member.id > 0 && member.id <= rendezvous.size) members.emplace(member.id, member);
  }
}

Generation host(const Rendezvous& rendezvous, const Member& self, Clock::time_point deadline) {
  Fd listener = protocol::listen_at(rendezvous.address, rendezvous.port);
  std::vector<Caller> callers;
  std::map<MemberId, Member> members{{self.id, self}};
  while (members.size() < rendezvous.size) {
    if (Clock::now() > deadline)
      throw Error("only {} of {} ranks have come to meet", members.size(), rendezvous.size);
    std::vector<pollfd> fds{{listener.get(), POLLIN, 0}};
    for (const Caller& caller : callers) fds.push_back(caller.channel.interest());
    ::poll(fds.data(), fds.size(), poll_timeout(deadline));
    for (size_t i = 0; i < callers.size(); ++i) {
      if (fds[i + 1].revents != 0) hear(callers[i], rendezvous, members);
    }
    std::erase_if(callers, [](const Caller& caller) { return !caller.channel.open(); });
    if (Fd socket(::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
        socket)
      callers.push_back({protocol::Channel(std::move(socket), longest_hello)});
    if (std::cmp_greater(std::ranges::count(callers, false, &Caller::trusted), most_strangers))
      callers.erase(std::ranges::find(callers, false, &Caller::trusted));
  }
  listener.reset();
  std::erase_if(callers, [](const Caller& caller) { return !caller.trusted; });
  Generation all{.number = 1};
  for (const auto& [id, member] : members) all.members.push_back(member);
  const protocol::Channel::Line line = protocol::Channel::line_of(protocol::Peers{all});
  for (Caller& caller : callers) caller.channel.send(line);
  for (Caller& caller : callers) caller.channel.drain();
  return all;
}

// Nothing if rank 0 is not there yet, or has hung up.
std::optional<Generation> call(const Rendezvous& rendezvous, const Member& self,
                               Clock::time_point deadline) {
  protocol::Channel channel(protocol::dial(rendezvous.address, rendezvous.port), longest_hello);
  const std::string nonce = random_hex(nonce_bytes);
  channel.send(protocol::Hello{.secret = nonce});
  for (bool trusted = false; channel.open() && Clock::now() < deadline;) {
    pollfd interest = channel.interest();
    ::poll(&interest, 1, poll_timeout(deadline));
    for (const protocol::Message& message : channel.pump()) {
      if (trusted) {
        if (const auto* answer = std::get_if<protocol::Peers>(&message)) return answer->generation;
        channel.send(protocol::Peers{{.members = {self}}});
        continue;
      }
      // A call to a port of this host on which nobody listens may be connected to itself.
      const auto* const hello = std::get_if<protocol::Hello>(&message);
      if (hello == nullptr || hello->secret.size() <= nonce.size()) return std::nullopt;
      const std::string nonces = nonce + hello->secret.substr(0, nonce.size());
      trusted = protocol::equal_in_constant_time(hello->secret.substr(nonce.size()),
                                                 proof_by("host", rendezvous, nonces));
      if (!trusted) {
        throw Error("what answers at {} does not have this job's secret",
                    protocol::with_port(rendezvous.address, rendezvous.port));
      }
      channel.set_limit(protocol::Channel::largest_message);
      channel.send(protocol::Hello{.secret = proof_by("caller", rendezvous, nonces)});
    }
  }
  return std::nullopt;
}

Generation call_until(const Rendezvous& rendezvous, const Member& self,
                      Clock::time_point deadline) {
  for (Duration pause = 1ms; Clock::now() < deadline;
       pause = std::min<Duration>(2 * pause, 100ms)) {
    if (auto generation = call(rendezvous, self, deadline)) return *std::move(generation);
    std::this_thread::sleep_for(pause);
  }
  throw Error("rank 0 has not answered at {}",
              protocol::with_port(rendezvous.address, rendezvous.port));
}

}  // namespace

Generation meet(const Rendezvous& rendezvous, const Member& self) {
  return (self.id == 1 ? host : call_until)(rendezvous, self, Clock::now() + rendezvous_time);
}

}  // namespace sgang::comm
