#include "launcher/rank/recipients.h"

#include <csignal>

#include "launcher/process/process.h"
#include "support/support.h"

namespace sgang::test {
namespace {

// Starts a command, and waits until it has written to descriptor 9 that its signals are set up.
pid_t start(const std::vector<std::string>& command) {
  process::Pipe ready;
  const pid_t child = process::spawn(
      {.arguments = command, .descriptors = {{9, ready.write.get()}}, .own_group = true});
  ready.write.reset();
  char byte = 0;
  CHECK(::read(ready.read.get(), &byte, 1) == 1);
  return child;
}

// How many of many looks at the command and its children find a handler for SIGTERM.
int handlers_seen(const std::vector<std::string>& command) {
  const pid_t child = start(command);
  int seen = 0;
  for (int looks = 0; looks < 200; ++looks) {
    seen +=
        rank::find_recipients(rank::ProcessTree(), ::getpid(), SIGTERM).handlers.empty() ? 0 : 1;
  }
  ::kill(-child, SIGKILL);
  CHECK(process::wait_for(child).signal == SIGKILL);
  return seen;
}

TEST_CASE("a command that a shell is starting is not taken for a signal's handler") {
  // Several at once, so that a new process often waits for a CPU between its fork and its exec.
  const std::string script =
      "echo >&9; for i in 1 2 3 4; do while :; do /bin/true; done & done; wait";
  CHECK(handlers_seen({"bash", "-c", script}) == 0);
  CHECK(handlers_seen({"bash", "-c", "trap : EXIT; echo >&9; while :; do /bin/true; done"}) == 0);
}

TEST_CASE("a program that is starting another is not taken for a signal's handler") {
  const std::string call = GENERATE("os.waitpid(os.posix_spawn('/bin/true', ['true'], {}), 0)",
                                    "subprocess.run('/bin/true')");
  const std::string script = "import os, subprocess\nos.write(9, b'x')\nwhile True: " + call;
  CHECK(handlers_seen({"python3", "-S", "-c", script}) == 0);
}

TEST_CASE("a program that blocks a signal to read it later is its handler") {
  const std::string script =
      "import os, signal\nsignal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())\n"
      "os.write(9, b'x'); signal.pause()";
  const pid_t child = start({"python3", "-S", "-c", script});
  CHECK(rank::find_recipients(rank::ProcessTree(), ::getpid(), SIGTERM).handlers.size() == 1);
  ::kill(child, SIGKILL);
  process::wait_for(child);
}

}  // namespace
}  // namespace sgang::test
