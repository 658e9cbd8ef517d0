#include "launcher/supervisor/slurm_requests.h"

#include "base/text.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/plan.h"
#include "launcher/queue/record_access.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/move.h"
#include "launcher/slurm/client.h"

namespace sgang::supervisor {

using queue::failure_of;

void SlurmRequests::make(const action::QueryJob&) {
  inbox_.in_background([this] {
    event::JobQueried answer;
    answer.answered = !failure_of([&] { answer.job = slurm::query(id_); });
    inbox_.post(std::move(answer));
  });
}

void SlurmRequests::make(const action::KeepNodes& keep) {
  inbox_.in_background([this, list = join(keep.nodes, ",")] {
    // scontrol leaves two scripts in its working directory.
    slurm::run({.arguments = {"scontrol", "update", "JobId=" + id_.text(), "NodeList=" + list},
                .directory = record_.path()});
  });
}

void SlurmRequests::make(const action::SubmitJoiners& submit) {
  plan::Options options =
      plan::joiner_options(job_, submit.count, submit.partition, submit.avoided);
  options.push_back({"output", plan::literal_output(record_.path() / "join.out")});
  options.push_back({"open-mode", "append"});
  contact_.address = submit.own_address;
  inbox_.in_background([this, options, contact = contact_, environment = hooks_.environment()] {
    event::JoinersSubmitted answer;
    const auto failure = failure_of([&] {
      record_.save(contact);
      const fs::path script = record_.path() / "join.sbatch";
      replace_file(script, plan::joiner_script(process::sgang_program()), Durability::cached);
      answer.array = slurm::submit(plan::as_arguments(options), script, {record_.path()},
                                   plan::outside_any_job(environment));
    });
    answer.error = failure.value_or("");
    inbox_.post(std::move(answer));
  });
}

void SlurmRequests::make(const action::CountJoiners& count) {
  inbox_.in_background([this, arrays = count.arrays] {
    event::JoinersCounted answer;
    failure_of([&] { answer.waiting = slurm::count_waiting(arrays); });
    inbox_.post(answer);
  });
}

void SlurmRequests::make(const action::CancelJoiners& cancel) {
  std::vector<std::string> command{"scancel", "--quiet"};
  if (cancel.only_waiting) command.emplace_back("--state=PENDING");
  for (const uint64_t array : cancel.arrays) command.push_back(std::to_string(array));
  inbox_.in_background([command] { slurm::run({command}); });
}

void SlurmRequests::make(const action::Requeue& requeue) {
  std::vector<std::string> arguments{requeue.hold ? "requeuehold" : "requeue"};
  if (requeue.only_if_running) arguments.emplace_back("Incomplete");
  arguments.push_back(id_.text());
  inbox_.in_background([this, arguments] {
    inbox_.post(event::Continued{failure_of([&] { slurm::control(arguments); }).value_or("")});
  });
}

void SlurmRequests::make(const action::Move& move, const store::Ledger& ledger) {
  inbox_.in_background([this, again = move.again, ledger] {
    queue::RecordAccess access(record_);
    const auto failure = failure_of([&] { queue::move_job(access, id_, ledger, again); });
    inbox_.post(event::Continued{failure.value_or("")});
  });
}

void SlurmRequests::make(const action::CancelJob&) {
  inbox_.in_background([this] {
    if (const auto job = queue::RecordAccess(record_).batch_job()) slurm::cancel(*job);
  });
}

}  // namespace sgang::supervisor
