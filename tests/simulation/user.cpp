#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/commands.h"
#include "launcher/queue/state/inference.h"
#include "world.h"

namespace sgang::simulation {

void User::run(FaultKind command) {
  waiting_.push_back(command);
  if (waiting_.size() > 1) return;
  world_.spawn([this](Fiber& fiber) {
    Access access(world_, fiber, login_node);
    for (; !waiting_.empty(); waiting_.pop_front()) run(access, waiting_.front());
  });
}

void User::run(Access& access, FaultKind command) {
  const spec::JobSpec& job = world_.scenario.job;
  world_.trace("$ sgang {}", name_of(command));
  world_.oracle.command_begins(command);
  const auto failure = queue::failure_of([&] {
    const store::Status seen = queue::current_status(access);
    world_.oracle.shown(seen);
    if (command == FaultKind::cancel) {
      if (!store::has_ended(seen.state)) queue::cancel(access, job, !job.teardown.empty());
    } else if (command == FaultKind::suspend) {
      queue::suspend(access, job, seen);
    } else if (command == FaultKind::resume) {
      queue::resume(access, job, seen, false, [](bool) { return ""; });
    } else {
      const spec::Role& workers = job.roles.front();
      queue::scale(access, job, seen,
                   world_.random.between(workers.min_replicas, workers.max_replicas), "");
    }
  });
  world_.trace("sgang {}: {}", name_of(command), failure.value_or("done"));
  if (!failure) world_.oracle.command_succeeds(command);
}

void User::see_it_through() {
  world_.spawn([this](Fiber& fiber) {
    Access access(world_, fiber, login_node);
    for (; !outcome_; fiber.sleep(4000)) {
      if (!waiting_.empty()) continue;
      const store::Status seen = queue::current_status(access);
      world_.oracle.shown(seen);
      if (store::has_ended(seen.state)) outcome_ = seen;
      if (seen.state == store::State::Suspended)
        run(access, access.request().cancel ? FaultKind::cancel : FaultKind::resume);
    }
  });
}

}  // namespace sgang::simulation
