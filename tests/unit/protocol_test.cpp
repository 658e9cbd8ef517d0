#include <arpa/inet.h>
#include <sys/socket.h>

#include <cmath>

#include "base/error.h"
#include "comm/protocol/lease.h"
#include "comm/protocol/replay.h"
#include "launcher/supervisor/server.h"
#include "support/support.h"

namespace sgang::test {
namespace {

using supervisor::Server;

const std::vector<protocol::Message> samples{
    protocol::Beat{},
    protocol::Hello{.secret = "s", .launch = 2, .task = 3, .endpoint = {"n1", "10.0.0.1", 80}},
    protocol::Exited{4, 1, 0, false, {"line\none", "\"two\""}},
    protocol::Ready{std::string("\0\xFF\n", 3), "why"},
    protocol::Stepped{7, 9, 0.25, 1e5},
    protocol::Peers{{5, {{1, "worker-0", "\x80", ~0ULL}, {9, "worker-1", ""}}, "id"}},
    protocol::Issue{
        5, 1, 6, {4, {{"worker", 8}}, 8, {{2, 1}}, {{3, 9, 1, 2, 2, 0}}}, {{0, "\x80"}}},
    protocol::Fetch{5, {2, 3}},
    protocol::Addresses{5, {{2, "a"}, {3, "b"}}},
    protocol::Abort{5, 9, "lost"},
    protocol::Beat{.saving = true},
    protocol::Release{true, true},
    protocol::Keeping{4000},
    protocol::LoopBegan{1, 20, 100, true},
    protocol::LoopEnded{},
    protocol::Notice{"the copy does not fit"},
    protocol::Saved{20, 1},
    protocol::Stores{{{"n1", "10.0.0.1", 4000}, {"n2", "10.0.0.2", 4001}}},
    protocol::Halt{},
    protocol::Died{},
};

Fd dial_loopback(int port) {
  Fd socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const sockaddr_in address{AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
  REQUIRE(::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) ==
          0);
  return socket;
}

bool hung_up(const Fd& socket) {
  char byte = 0;
  return ::recv(socket.get(), &byte, 1, MSG_DONTWAIT) == 0 || errno == ECONNRESET;
}

// Runs the server until the condition holds, and returns what it let through.
std::vector<supervisor::Event> serve_until(Server& server,
                                           const std::function<bool(size_t)>& done) {
  std::vector<supervisor::Event> events;
  for (const auto deadline = Clock::now() + 30s; !done(events.size());) {
    REQUIRE(Clock::now() < deadline);
    pollfd interest = server.interest();
    ::poll(&interest, 1, 10);
    server.receive(events);
  }
  return events;
}

}  // namespace

TEST_CASE("messages arrive whole however the stream is cut") {
  std::array<int, 2> ends{};
  REQUIRE(::socketpair(AF_UNIX, SOCK_STREAM, 0, ends.data()) == 0);
  const Fd writer(ends[0]);
  protocol::Channel reader{Fd(ends[1])};
  Random random(5);
  std::string sent;
  for (int i = 0; i < 200; ++i) sent += protocol::encode(random.pick(samples)) + '\n';
  std::string received;
  for (size_t at = 0; at < sent.size();) {
    const std::string piece = sent.substr(at, random.between(1, 200));
    at += piece.size();
    REQUIRE(write_fully(writer.get(), piece));
    for (const auto& message : reader.pump()) received += protocol::encode(message) + '\n';
  }
  CHECK(received == sent);
  CHECK(std::get<protocol::Ready>(protocol::decode(protocol::encode(samples[3]))).address ==
        std::string("\0\xFF\n", 3));
}

TEST_CASE("a loss that is not known arrives as NaN") {
  const auto message = protocol::decode(protocol::encode(protocol::Stepped{7, 9, std::nan("")}));
  CHECK(std::isnan(std::get<protocol::Stepped>(message).loss));
}

TEST_CASE("an agent repeats its store and its last loop, and no notice") {
  protocol::Replay replay;
  for (const protocol::Message& message : std::vector<protocol::Message>{
           protocol::Keeping{4000}, protocol::LoopBegan{0}, protocol::Stepped{9},
           protocol::Saved{9}, protocol::LoopEnded{}, protocol::Notice{"once"},
           protocol::LoopBegan{1}}) {
    replay.sent(message);
  }
  REQUIRE(replay.messages().size() == 2);
  CHECK(std::get<protocol::Keeping>(replay.messages()[0]).port == 4000);
  CHECK(std::get<protocol::LoopBegan>(replay.messages()[1]).loop == 1);
}

TEST_CASE("a mangled message is either some message or an Error") {
  Random random(6);
  int refused = 0;
  for (int i = 0; i < 10'000; ++i) {
    try {
      protocol::decode(random.mutate(protocol::encode(random.pick(samples))));
    } catch (const Error&) {
      ++refused;
    }
  }
  CHECK(refused > 5000);
  CHECK_THROWS_AS(protocol::decode(std::string(1'000'000, '[')), Error);
}

TEST_CASE("the supervisor hears only from those who hold the secret") {
  Server server(protocol::listen_anywhere(), "right");
  const auto hello = [](const char* secret) {
    return protocol::encode(protocol::Hello{.secret = secret}) + '\n';
  };
  for (const std::string& opening :
       {hello("wrong") + hello("right"), hello("righ"), hello(""),
        protocol::encode(protocol::Failed{"x"}) + '\n', std::string("GET / HTTP/1.1\r\n\r\n"),
        std::string(5000, 'x')}) {
    const Fd stranger = dial_loopback(server.port());
    REQUIRE(write_fully(stranger.get(), opening));
    CHECK(serve_until(server, [&](size_t) { return hung_up(stranger); }).empty());
  }

  std::vector<Fd> silent;
  for (int i = 0; i < 400; ++i) silent.push_back(dial_loopback(server.port()));
  const Fd agent = dial_loopback(server.port());
  REQUIRE(write_fully(
      agent.get(),
      hello("right") + protocol::encode(protocol::Failed{std::string(5000, 'x')}) + "\nrubbish\n"));
  const auto events = serve_until(server, [](size_t count) { return count >= 3; });
  CHECK(std::holds_alternative<supervisor::event::Connected>(events[0]));
  CHECK(std::holds_alternative<protocol::Failed>(
      std::get<supervisor::event::Received>(events[1]).message));
  CHECK(std::holds_alternative<supervisor::event::Disconnected>(events[2]));
  CHECK(hung_up(silent.front()));
}

TEST_CASE("a client that stops reading holds up no other") {
  Server server(protocol::listen_anywhere(), "s");
  const Fd stalled = dial_loopback(server.port());
  protocol::Channel healthy(dial_loopback(server.port()));
  REQUIRE(write_fully(stalled.get(), protocol::encode(protocol::Hello{.secret = "s"}) + '\n'));
  const auto next_agent = [&] {
    const auto events = serve_until(server, [](size_t count) { return count == 1; });
    return std::get<supervisor::event::Connected>(events[0]).agent;
  };
  const auto first = next_agent();
  healthy.send(protocol::Hello{.secret = "s"});
  const auto second = next_agent();

  for (int i = 0; i < 8; ++i)
    server.send(first, protocol::Channel::line_of(protocol::Failed{std::string(1 << 20, 'x')}));
  server.send(second, protocol::Channel::line_of(protocol::Stop{}));
  CHECK(serve_until(server, [&](size_t) { return !healthy.pump().empty(); }).empty());
}

TEST_CASE("a lease runs from the beat that was answered, and not from the answer") {
  const Clock::time_point start;
  protocol::Lease lease(start);
  for (const auto time : {1s, 2s, 3s}) lease.beat_sent(start + time);
  CHECK(lease.start() == start);
  lease.beat_answered();
  CHECK(lease.start() == start + 1s);
  lease.connected();
  lease.beat_sent(start + 9s);
  lease.beat_answered();
  CHECK(lease.start() == start + 9s);
}

}  // namespace sgang::test
