#include <algorithm>
#include <csignal>

#include "base/text.h"
#include "launcher/supervisor/gang.h"

namespace sgang::supervisor {

using store::State;

// Their order in time is lost. A command's successes go first, since a failure beside the deciding
// one is most likely its consequence.
void Gang::handle(const std::vector<Server::Event>& events) {
  std::set<Server::Client> first;
  for (const auto& [client, message] : events) {
    const auto* const exit = message ? std::get_if<protocol::Exited>(&*message) : nullptr;
    if (!engine() && exit != nullptr && exit->code == 0 && exit->signal == 0) first.insert(client);
  }
  for (const bool early : {true, false}) {
    for (const Server::Event& event : events) {
      if (first.contains(event.client) == early) handle(event);
    }
  }
}

void Gang::handle(const Server::Event& event) {
  now_ = stopwatch_.now();
  const auto known = by_client_.find(event.client);
  if (known != by_client_.end()) {
    Slot& slot = *known->second;
    slot.heard = now_;
    if (event.message) {
      hear(slot, *event.message);
    } else {
      agent_lost(slot, "lost its agent", false);
    }
  } else if (!event.message) {
    leaving_.erase(event.client);
  } else if (const auto* hello = std::get_if<protocol::Hello>(&*event.message)) {
    greet(event.client, *hello);
  }
  deliver_letters();
}

Gang::Slot* Gang::slot_for(const protocol::Hello& hello) {
  if (mode_ >= Mode::draining) return nullptr;
  for (Slot& slot : slots_) {
    if (slot.phase == Phase::launching && slot.client == 0 && slot.launch == hello.launch &&
        slot.task == hello.task) {
      return slot.adopted || hello.member == 0 ? &slot : nullptr;
    }
  }
  if (hello.launch != 0 || hello.member != 0) return nullptr;

  allocation_.joiner_arrived();
  const int wanted = journal_.request().replicas;
  const auto vacant = std::ranges::find(slots_, Phase::vacant, &Slot::phase);
  if (mode_ != Mode::running || past_steps_ || vacant == slots_.end() || serves(*vacant) ||
      (wanted != 0 && live_workers() >= wanted - job_.servers())) {
    return nullptr;
  }
  expect(*vacant, 0, hello.task);
  status().slurm_jobs.push_back(hello.task);
  return &*vacant;
}

void Gang::greet(Server::Client client, const protocol::Hello& hello) {
  Slot* const found = slot_for(hello);
  if (found == nullptr) return server_.send(client, protocol::Release{});
  Slot& slot = *found;
  by_client_[client] = &slot;
  slot.client = client;
  slot.heard = now_;
  slot.endpoint = hello.endpoint;
  slot.view.node = hello.endpoint.node;
  if (slot.launch != 0) slot.home = hello.endpoint.node;
  if (own_address_.empty()) own_address_ = server_.own_address(client).value_or("");
  // srun may wait long for its step, but once one task has begun the others should soon follow.
  for (Slot& other : slots_) {
    if (other.phase == Phase::launching && other.launch == slot.launch && other.client == 0 &&
        !other.due) {
      other.due = now_ + 3 * job_.restart.silence;
    }
  }
  changed_ = true;
  if (!slot.adopted) return admit(slot);

  const MemberId listed = std::exchange(slot.member, hello.member);
  if (engine() && hello.member != 0) roster_.adopt(hello.member, slot.rank, hello.generation);
  if (listed != hello.member) roster_.lose(listed, slot.name + " has been replaced");
  if (hello.member == 0) return admit(slot);
  slot.phase = Phase::running;
  slot.due.reset();
  if (mode_ == Mode::stopping) server_.send(client, protocol::Stop{});
  // The last supervisor may have died having started only some.
  if (!engine()) admit(slot);
}

void Gang::hear(Slot& slot, const protocol::Message& message) {
  journal_.tally().hear(message, slot.view.node, Clock::now());
  if (std::holds_alternative<protocol::Beat>(message)) return;
  changed_ |= !std::holds_alternative<protocol::Stepped>(message);
  std::visit(protocol::Overloaded{
                 [&](const protocol::Started& started) {
                   slot.view.pid = started.pid;
                   slot.view.state = State::Running;
                 },
                 [&](const protocol::Exited& exit) { exited(slot, exit); },
                 [&](const protocol::Warned&) { warned(slot); },
                 [&](const protocol::Failed& failed) { slot.fatal = failed.reason; },
                 [&](const protocol::Ready& news) { ready(slot, news); },
                 [&](const protocol::Fetch& fetch) { roster_.fetch(slot.member, fetch); },
                 [&](const protocol::Joined& news) { joined(slot, news); },
                 [&](const protocol::Concluded&) { leave_steps(slot); },
                 [&](const protocol::Resumed& resumed) {
                   status().resumed_from = status().saved_step = status().step = resumed.step;
                   status().note(unix_ms(), fmt::format("resumed from the checkpoint of step {}",
                                                        resumed.step));
                 },
                 [&](const protocol::Stepped& stepped) {
                   progressed_ = now_;
                   fruitless_.clear();
                   status().step = stepped.step;
                   status().total_steps = stepped.total;
                   status().loss = stepped.loss;
                   status().samples_per_second = stepped.samples_per_second;
                   status().lr = stepped.lr;
                   status().loss_scale = stepped.loss_scale;
                   status().skipped_steps = stepped.skipped_steps;
                   status().memory = stepped.memory;
                   status().gpu_memory = stepped.gpu_memory;
                   if (stepped.step <= ledger().highest_step) return;
                   ledger().highest_step = stepped.step;
                   ledger().strikes = 0;
                 },
                 [&](const protocol::Evaluated& result) {
                   progressed_ = now_;
                   status().accuracy = result.accuracy;
                 },
                 [&](const protocol::Saved& saved) {
                   status().saved_step = saved.step;
                   status().step = std::max(status().step, saved.step);
                 },
                 [](const auto&) {},
             },
             message);
}

void Gang::ready(Slot& slot, const protocol::Ready& ready) {
  if (!ready.cause.empty() && !slot.aborted) fruitless_.insert(roster_.generation());
  slot.aborted.reset();
  // A rank may report a death just before the dead one's agent does, so one is never enough.
  if (std::ssize(fruitless_) > job_.restart.max + 2) {
    give_up_alone({Ending::Kind::failed, fmt::format("the ranks cannot reach each other: {} {}",
                                                     slot.name, ready.cause)});
    if (!slot.live()) return;
  }
  roster_.ready(slot.member, ready);
}

void Gang::joined(Slot& slot, const protocol::Joined& joined) {
  slot.view.transport = joined.transport;
  slot.failures = 0;
  if (joined.generation <= joined_generation_) return;
  joined_generation_ = joined.generation;
  progressed_ = now_;
  status().step = joined.step;
  // One rank can get this far only if all have finalized PMIx.
  if (std::exchange(ledger().formed, true)) {
    const auto members = std::ranges::count_if(
        slots_, [&](const Slot& other) { return roster_.has_joined(other.member); });
    journal_.note(fmt::format("generation {}: {} from step {}", joined.generation,
                              counted(members, "rank"), joined.step));
  }
  if (mode_ == Mode::running) set_quorum(job_.least_ranks(), job_.servers());
  roster_.confirm(joined.generation);
}

void Gang::leave_steps(const Slot& slot) {
  if (!engine() || mode_ >= Mode::draining || !roster_.has_joined(slot.member)) return;
  // What the script does after its loop may be the work of the rank that is missing.
  if (slot.aborted && mode_ == Mode::running)
    return relaunch(slot, "a rank was lost as training ended", exit_failure);
  past_steps_ = true;
  for (Slot& other : slots_) {
    if (other.live() && !roster_.has_joined(other.member)) release(other, Phase::vacant);
  }
  roster_.close();
}

void Gang::warned(Slot& slot) {
  if (slot.launch != 0) return stop({Ending::Kind::warned, "told to stop"});
  if (mode_ != Mode::running || slot.retiring) return;
  journal_.note(fmt::format("the joining job of {} is ending", slot.name));
  retire(slot);
}

void Gang::exited(Slot& slot, const protocol::Exited& exit) {
  if (slot.phase != Phase::running || exit.member != slot.member) return;
  const process::Exit how{exit.code, exit.signal};
  // It never came to take steps.
  if (job_.stepping && !ledger().formed && how.ok()) past_steps_ = true;
  // A command that has not concluded has failed, whatever a shell around it makes of that.
  const bool clean = engine() ? job_.train && (how.ok() || how.code == exit_resumable) : how.ok();
  if (job_.takes_steps() && slot.retiring && !roster_.has_joined(slot.member))
    return release(slot, Phase::vacant);

  if (clean && mode_ == Mode::running && policy(slot) == spec::RestartPolicy::always &&
      !std::ranges::binary_search(deciders_, slot.rank)) {
    status().count_restart(unix_ms(), slot.name + " exited, and its policy is always", true);
    slot.member = 0;
    return rest(slot, ++slot.failures);
  }
  // A command that was told to stop may well exit with 0, or die of the signal.
  if (concluded_ || (!engine() && (clean || mode_ == Mode::stopping))) {
    slot.phase = Phase::done;
    if (mode_ == Mode::running) slot.view.state = State::Succeeded;
    // Now, since a peer that fails for the loss of this one may be the very next event.
    if (mode_ == Mode::running && !engine()) check_success();
    if (how.signal != 0 && ending_ && ending_->kind > Ending::Kind::cancelled &&
        !std::exchange(told_unsaved_, true)) {
      journal_.note(fmt::format("{} {}, so it may not have saved", slot.name, how.text()));
    }
  } else if (clean) {
    // No rank of the engine gets here before the last checkpoint is published.
    concluded_ = true;
    slot.phase = Phase::done;
    if (how.ok()) {
      ending_ = {Ending::Kind::succeeded};
    } else if (!ending_) {
      ending_ = {Ending::Kind::warned, "told to stop"};
    }
    mode_ = Mode::stopping;
    deadline_ = now_ + job_.restart.silence;
    for (Slot& other : slots_) {
      if (other.live() && !roster_.has_joined(other.member)) release(other, Phase::vacant);
    }
    roster_.close();
  } else if (!engine() && slot.fatal.empty() &&
             std::ranges::count(job_.restart.requeue_on_exit, how.code) > 0) {
    slot.phase = Phase::done;
    stop({Ending::Kind::asked, fmt::format("{} {}, to be requeued", slot.name, how.text())});
  } else {
    // The engine cannot report what is wrong before it has a line to us.
    if (job_.train && how.code == exit_bad_input && slot.fatal.empty() &&
        !exit.last_lines.empty()) {
      slot.fatal = exit.last_lines.back();
    }
    std::string detail;
    // What a program last printed says nothing about why someone killed it.
    if (how.signal != SIGKILL) {
      for (const std::string& line : exit.last_lines) detail += "\n  " + line;
    }
    if (how.ok())
      return program_failed(slot, "ended in the middle of training", detail, exit_failure);
    std::string what = exit.frozen ? "was frozen, and has been evicted" : how.text();
    if (exit.out_of_memory) what = "ran out of memory, and " + what;
    program_failed(slot, what, detail, how.status());
  }
}

}  // namespace sgang::supervisor
