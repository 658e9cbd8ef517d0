#include "comm/bootstrap/rendezvous.h"

#include <future>

#include "../support/support.h"
#include "base/error.h"
#include "base/text.h"
#include "comm/protocol/channel.h"
#include "comm/protocol/proof.h"
#include "comm/protocol/sockets.h"

namespace sgang::test {
namespace {

// All that it is told until the other side hangs up.
std::vector<protocol::Message> hear_out(protocol::Channel& channel) {
  std::vector<protocol::Message> heard;
  while (channel.open()) {
    pollfd interest = channel.interest();
    ::poll(&interest, 1, -1);
    for (protocol::Message& message : channel.pump()) heard.push_back(std::move(message));
  }
  return heard;
}

}  // namespace

// From `openssl mac -macopt hexkey:KEY SIPHASH`.
TEST_CASE("a proof is the SipHash of its text") {
  const std::string key = "000102030405060708090a0b0c0d0e0f";
  CHECK(protocol::proof_of(key, "") == "a3817f04ba25a8e66df67214c7550293");
  CHECK(protocol::proof_of(key, "12345678") == "86da31e21d1241e0e933a215f9e2faae");
  CHECK(protocol::proof_of(key, "more than two words \xff") == "506a645000e52f1e6e18d59175ce8131");
  CHECK_THROWS_AS(protocol::proof_of("", "text"), InputError);
}

TEST_CASE("a caller without the job's secret cannot join, read or delay the rendezvous") {
  const int port = protocol::port_of(protocol::listen_at("127.0.0.1", 0).get());
  const comm::Rendezvous rendezvous{"127.0.0.1", port, 2, random_hex(16)};
  auto host =
      std::async(std::launch::async, [&] { return comm::meet(rendezvous, {1, "first", "a"}); });

  comm::Rendezvous of_another_job = rendezvous;
  of_another_job.secret = random_hex(16);
  CHECK_THROWS_WITH(comm::meet(of_another_job, {2, "other", "x"}), Catch::Contains("secret"));

  const protocol::Peers greeting{{.members = {{2, "other", "x"}}}};
  const protocol::Hello guess{.secret = random_hex(16)};
  std::vector<protocol::Channel> callers;
  for (const auto& messages : std::vector<std::vector<protocol::Message>>{
           {}, {greeting}, {guess, greeting}, {guess, guess, greeting}, {guess}}) {
    callers.emplace_back(protocol::dial(rendezvous.address, port));
    for (const protocol::Message& message : messages) callers.back().send(message);
    callers.back().drain();
  }

  // Longer than a stranger's messages may be.
  const std::string address(5000, 'b');
  for (const comm::Generation& all : {comm::meet(rendezvous, {2, "second", address}), host.get()}) {
    REQUIRE(all.members.size() == 2);
    CHECK(all.members[0].address == "a");
    CHECK(all.members[1].address == address);
  }
  for (protocol::Channel& caller : callers) {
    for (const protocol::Message& message : hear_out(caller)) {
      CHECK(std::holds_alternative<protocol::Hello>(message));
      CHECK(protocol::encode(message).find(rendezvous.secret) == std::string::npos);
    }
  }
}

}  // namespace sgang::test
