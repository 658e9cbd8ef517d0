#include "launcher/rank/program_socket.h"

#include <sys/syscall.h>
#include <sys/wait.h>

#include <csignal>

#include "base/text.h"
#include "comm/protocol/agent_socket.h"
#include "launcher/process/process.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// Runs `work` in a child, which exits with its result, and answers the child's calls meanwhile.
int in_child(rank::ProgramSocket& socket, const std::function<int()>& work) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(work());
  for (const auto deadline = Clock::now() + 30s;;) {
    REQUIRE(Clock::now() < deadline);
    CHECK_FALSE(socket.answer());
    if (const auto exit = process::try_wait(child)) return exit->status();
    std::vector<pollfd> fds = socket.interests();
    ::poll(fds.data(), fds.size(), 1);
  }
}

bool gets_line(rank::ProgramSocket& socket) {
  return in_child(socket, [&] {
           return protocol::ask_for_line(protocol::connect_to_path(socket.path()).get()) ? 0 : 1;
         }) == 0;
}

TEST_CASE("only a program's first process gets the line, however long the socket's path is") {
  const TemporaryDirectory top;
  const fs::path directory = top.path() / std::string(200, 'd');
  make_directories(directory);
  const bool offered = GENERATE(true, false);
  rank::ProgramSocket socket(directory, 7, offered);
  REQUIRE(socket.listening());
  CHECK(gets_line(socket) == offered);
  socket.line().pump();
  CHECK_FALSE(socket.line().open());
  CHECK_FALSE(gets_line(socket));
}

TEST_CASE("the lifeline tells of a death before the process is reaped, and not of a leaving") {
  void* robust_list = nullptr;
  size_t length = 0;
  if (::syscall(SYS_get_robust_list, 0, &robust_list, &length) != 0 && errno == ENOSYS) {
    WARN("skipped: there are no robust futexes here, as under qemu's emulation of a process");
    return;
  }
  const TemporaryDirectory directory;
  rank::ProgramSocket socket(directory.path(), 7, true);
  REQUIRE(gets_line(socket));
  const bool dies = GENERATE(true, false);
  const auto lifeline = protocol::Lifeline::open(socket.path());
  const pid_t child = ::fork();
  if (child == 0) {
    lifeline.lock();
    ::raise(SIGSTOP);
    lifeline.unlock();
    ::_exit(0);
  }
  ::waitpid(child, nullptr, WUNTRACED);
  if (dies) socket.watch_lifeline();
  CHECK_FALSE(socket.take_death());
  ::kill(child, dies ? SIGKILL : SIGCONT);
  if (dies) {
    pollfd death = socket.interests().back();
    REQUIRE(::poll(&death, 1, 30'000) == 1);
    CHECK(socket.take_death());
    CHECK_FALSE(socket.take_death());
  } else {
    CHECK_FALSE(lifeline.await_death());
  }
  ::waitpid(child, nullptr, 0);
}

TEST_CASE("a process that is not below the agent does not get the line") {
  const TemporaryDirectory directory;
  rank::ProgramSocket socket(directory.path(), 7, true);
  protocol::Channel caller(protocol::connect_to_path(socket.path()));
  caller.send(protocol::Hello{});
  socket.answer();
  CHECK(caller.pump().empty());
  CHECK_FALSE(caller.open());
  CHECK(gets_line(socket));
}

TEST_CASE("an order to stop reaches a program that calls only later") {
  const TemporaryDirectory directory;
  rank::ProgramSocket socket(directory.path(), 7, true);
  socket.send_stop();
  CHECK(in_child(socket, [&] {
          Fd connection = protocol::connect_to_path(socket.path());
          protocol::ask_for_line(connection.get());
          protocol::Channel line(std::move(connection));
          pollfd interest = line.interest();
          ::poll(&interest, 1, 10'000);
          const std::vector<protocol::Message> messages = line.pump();
          return messages.size() == 1 && std::holds_alternative<protocol::Stop>(messages[0]) ? 0
                                                                                             : 1;
        }) == 0);
}

TEST_CASE("the first failure that any process reports counts, even after it has gone") {
  const TemporaryDirectory directory;
  rank::ProgramSocket socket(directory.path(), 7, false);
  const auto report = [&](const char* reason) {
    protocol::Channel(protocol::connect_to_path(socket.path())).send(protocol::Failed{reason});
  };
  report("first");
  report("second");
  CHECK(socket.answer() == "first");
  report("third");
  CHECK_FALSE(socket.answer());
}

}  // namespace
}  // namespace sgang::test
