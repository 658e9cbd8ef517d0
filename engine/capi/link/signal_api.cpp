// The edge for signals.

#include <unistd.h>

#include <atomic>
#include <csignal>

#include "base/text.h"
#include "comm/bootstrap/membership.h"
#include "comm/protocol/variables.h"
#include "engine/capi/link/run_signals.h"
#include "engine/capi/sgang.h"

namespace {

using Handler = void (*)(int, siginfo_t*, void*);

std::atomic<pid_t> running_process = 0;
std::atomic<pid_t> shield_parent = 0;
struct sigaction behind_shield;

struct sigaction action_of(int number) {
  struct sigaction action{};
  ::sigaction(number, nullptr, &action);
  return action;
}

void handle_with(int number, Handler handler) {
  struct sigaction action{};
  action.sa_sigaction = handler;
  action.sa_flags = SA_SIGINFO | SA_RESTART;
  ::sigaction(number, &action, nullptr);
}

void die_of(int number) {
  std::signal(number, SIG_DFL);
  ::raise(number);
}

void on_run_signal(int number, siginfo_t* /*sent*/, void* /*context*/) {
  if (number == SIGUSR1) return sgang_request_save();
  // A forked child has the handler, and no part in the run.
  ::getpid() == running_process ? sgang_request_stop() : die_of(number);
}

void on_shielded_signal(int number, siginfo_t* sent, void* context) {
  if (number != SIGTERM || (sent->si_pid != shield_parent && sent->si_pid != ::getpid())) return;
  if (behind_shield.sa_handler == SIG_DFL) return die_of(number);
  if ((behind_shield.sa_flags & SA_SIGINFO) != 0)
    return behind_shield.sa_sigaction(number, sent, context);
  behind_shield.sa_handler(number);
}

}  // namespace

namespace sgang::capi {

RunSignals::RunSignals(bool stops_on_term) {
  running_process = ::getpid();
  for (const int number : {SIGUSR1, SIGTERM}) {
    // As the job's warning, SIGUSR1 asks for more than a checkpoint.
    const bool wanted =
        number == SIGTERM ? stops_on_term : get_env(protocol::variables::restart_signal) != "USR1";
    if (!wanted || action_of(number).sa_handler != SIG_DFL) continue;
    handle_with(number, on_run_signal);
    taken_.push_back(number);
  }
}

RunSignals::~RunSignals() {
  for (const int number : taken_) {
    if (action_of(number).sa_sigaction == on_run_signal) std::signal(number, SIG_DFL);
  }
}

}  // namespace sgang::capi

void sgang_request_save() { sgang::comm::save_requested = true; }

void sgang_shield(int32_t parent) {
  shield_parent = parent;
  if (const struct sigaction action = action_of(SIGTERM);
      action.sa_handler != SIG_IGN && action.sa_sigaction != on_shielded_signal) {
    behind_shield = action;
    handle_with(SIGTERM, on_shielded_signal);
  }
  if (action_of(SIGUSR1).sa_handler == SIG_DFL) handle_with(SIGUSR1, on_shielded_signal);
}
