#include "launcher/queue/record_access.h"

#include <fcntl.h>

#include <thread>

#include "base/clock.h"
#include "launcher/plan/plan.h"
#include "launcher/queue/batch_job.h"
#include "launcher/slurm/config.h"
#include "launcher/store/logs.h"

namespace sgang::queue {

store::Request RecordAccess::request() {
  // It cannot be read while it is being written. One that stays so is damaged, and asks nothing.
  for (int reads = 0; reads < 5; ++reads) {
    if (auto request = record_.request()) return *std::move(request);
    pause(20ms);
  }
  return {};
}

void RecordAccess::log(uint64_t number, const std::string& line) {
  replace_file(store::log_path(record_, "sgang", number), store::stamp_line(line),
               Durability::cached);
}

std::optional<slurm::JobId> RecordAccess::batch_job() {
  record_.refresh();
  return queue::batch_job(record_.origin());
}

void RecordAccess::set_batch_job(slurm::JobId job) {
  // Slurm may have given the id out before.
  unclaim(job);
  record_.save(store::Origin{.slurm_job = job.number, .sandbox = store::sandbox_id()});
}

bool RecordAccess::claim(slurm::JobId job) {
  const fs::path mark = record_.succession(job.number);
  if (Fd(::open(mark.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600))) return true;
  if (errno != EEXIST) throw_errno("cannot write {}", mark.native());
  return false;
}

void RecordAccess::unclaim(slurm::JobId job) { ::unlink(record_.succession(job.number).c_str()); }

bool RecordAccess::claimed(slurm::JobId job) {
  record_.refresh();
  std::error_code ignored;
  return fs::exists(record_.succession(job.number), ignored);
}

std::optional<slurm::JobInfo> RecordAccess::query(slurm::JobId job) {
  return queued_job(record_, job);
}

void RecordAccess::cancel(slurm::JobId job) { slurm::cancel(job); }
void RecordAccess::hold(slurm::JobId job) { slurm::control({"uhold", job.text()}); }
void RecordAccess::release(slurm::JobId job) { slurm::control({"release", job.text()}); }

bool RecordAccess::is_new(uint64_t id, const slurm::JobInfo& job) {
  const auto current = batch_job();
  if (!current) return true;
  if (id == current->number || claimed({id})) return false;
  // One that has started waits only so long for the record to name it: see is_own_batch_job().
  constexpr int64_t recent_ms = 45'000;
  return job.state == "PENDING" || job.state == "CONFIGURING" ||
         (job.running() && job.start_ms > unix_ms() - recent_ms);
}

std::optional<slurm::JobId> RecordAccess::submit(const Avoid& avoid) {
  spec::Submission submission = record_.submission();
  spec::SlurmOptions& options = submission.job.slurm;
  if (record_.origin().slurm_job) {
    std::erase_if(options, [](const spec::SlurmOption& option) {
      return option.name == "begin" || option.name == "dependency" || option.name == "hold";
    });
  }
  plan::exclude(options, avoid.nodes);
  if (avoid.death_ms) {
    const auto left = slurm::node_timeout() - Duration(unix_ms() - *avoid.death_ms);
    if (left > 1s) options.push_back({"begin", fmt::format("now+{}", left / 1s)});
  }
  try {
    const slurm::Batch batch =
        write_script(std::move(submission), record_.script(),
                     plan::literal_output(record_.slurm_output()), record_.path());
    return slurm::JobId{submitter_.submit(batch, std::bind_front(&RecordAccess::is_new, this))};
  } catch (const slurm::Refusal& refusal) {
    const bool lacks_nodes = std::string_view(refusal.what()).find("node") != std::string::npos;
    if (avoid.nodes.empty() || !lacks_nodes) throw;
    return std::nullopt;
  }
}

int64_t RecordAccess::now_ms() { return unix_ms(); }
void RecordAccess::pause(std::chrono::milliseconds time) { std::this_thread::sleep_for(time); }

}  // namespace sgang::queue
