#include "world.h"

namespace sgang::simulation {

// Others may act between any two calls.
Disk& Access::reach(bool needs_space) {
  if (world_.random.chance(needs_space ? 50 : 10)) fiber_.sleep(world_.random.below(30));
  if (!world_.reaches_disk(node_)) throw Error("Input/output error");
  if (needs_space && world_.home_is_full()) throw Error("No space left on device");
  return world_.disk;
}

void Access::ask_slurm(const std::function<void()>& effect) {
  const Slurm::Fate fate = world_.slurm.fate_of_request(node_);
  fiber_.sleep(fate.before);
  if (fate.takes_effect) effect();
  fiber_.sleep(fate.after);
  if (!fate.answered) throw Error("Socket timed out on send/recv operation");
}

store::Status Access::status() { return reach().status; }

void Access::save(const store::Status& status) {
  reach(true);
  world_.record(status);
}

store::Request Access::request() { return reach().request; }

void Access::save(const store::Request& request) {
  reach().request = request;
  world_.record_has_changed();
}

void Access::log(uint64_t, const std::string& line) {
  reach(true);
  world_.trace("n{} logs: {}", node_, line);
}

bool Access::supervised(const store::Status& status) {
  const Disk& disk = reach();
  if (status.boot_id.empty()) return false;
  if (world_.scenario.commands_see_the_lock) return disk.lock != nullptr && disk.lock->alive();
  return now_ms() - status.heartbeat_ms < 30'000;
}

std::optional<slurm::JobId> Access::batch_job() { return reach().batch_job; }

void Access::set_batch_job(slurm::JobId job) {
  reach(true).batch_job = job;
  world_.trace("the record names job {}", job.number);
  world_.record_has_changed();
}

bool Access::claim(slurm::JobId job) {
  const bool claimed = reach().claims.insert(job.number).second;
  if (claimed) world_.trace("n{} claims job {}", node_, job.number);
  return claimed;
}

void Access::unclaim(slurm::JobId job) {
  reach().claims.erase(job.number);
  world_.trace("n{} withdraws its claim", node_);
}

bool Access::claimed(slurm::JobId job) { return reach().claims.contains(job.number); }

std::optional<slurm::JobInfo> Access::query(slurm::JobId job) {
  slurm::JobInfo info;
  ask_slurm([&] { info = world_.slurm.query(job.number); });
  return info;
}

void Access::cancel(slurm::JobId job) {
  ask_slurm([&] { world_.slurm.cancel(job.number); });
}

void Access::hold(slurm::JobId job) {
  ask_slurm([&] { world_.slurm.hold(job.number, true); });
}

void Access::release(slurm::JobId job) {
  ask_slurm([&] { world_.slurm.hold(job.number, false); });
}

std::optional<slurm::JobId> Access::submit(const queue::Avoid& avoid) {
  reach(true);  // for the script
  std::optional<uint64_t> id;
  ask_slurm([&] { id = world_.slurm.submit(avoid); });
  return id ? std::optional(slurm::JobId{*id}) : std::nullopt;
}

int64_t Access::now_ms() { return world_.unix_ms(); }

}  // namespace sgang::simulation
