#include "launcher/supervisor/slurm_requests.h"

#include "base/text.h"
#include "launcher/plan/inheritance.h"
#include "launcher/plan/plan.h"
#include "launcher/queue/record_access.h"
#include "launcher/queue/state/attempt.h"
#include "launcher/queue/state/move.h"
#include "launcher/slurm/client.h"

namespace sgang::supervisor {
namespace {

// For a request that can be repeated safely, and whose answer the core does not wait for.
void repeat_if_unanswered(const std::function<void()>& request) {
  constexpr int most_tries = 3;
  for (int tries = 1;; ++tries) {
    try {
      return request();
    } catch (const slurm::Refusal& refusal) {
      if (tries == most_tries || !slurm::is_no_answer(refusal.what())) throw;
    }
  }
}

}  // namespace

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
    repeat_if_unanswered([&] {
      slurm::run({.arguments = {"scontrol", "update", "JobId=" + id_.text(), "NodeList=" + list},
                  .directory = record_.path()});
    });
  });
}

uint64_t SlurmRequests::submit_joiners(const action::SubmitJoiners& submit,
                                       process::Environment environment) {
  plan::Options options =
      plan::joiner_options(job_, submit.count, submit.partition, submit.avoided);
  options.push_back({"output", plan::literal_output(record_.path() / "join.out")});
  options.push_back({"open-mode", "append"});
  const slurm::Batch batch{plan::as_arguments(options),
                           record_.path() / "join.sbatch",
                           {record_.path()},
                           std::move(environment)};
  replace_file(batch.script, plan::joiner_script(process::sgang_program()), Durability::cached);
  const uint64_t array = submitter_.submit(batch, [this](uint64_t id, const slurm::JobInfo& job) {
    return !joiner_arrays_.contains(id) && !job.ended();
  });
  joiner_arrays_.insert(array);
  return array;
}

void SlurmRequests::make(const action::SubmitJoiners& submit) {
  contact_.address = submit.own_address;
  inbox_.in_background([this, submit, contact = contact_,
                        environment = plan::outside_any_job(hooks_.environment())] {
    event::JoinersSubmitted answer;
    const auto attempt = [&](const action::SubmitJoiners& order) {
      return failure_of([&] {
               record_.save(contact);
               answer.array = submit_joiners(order, environment);
             })
          .value_or("");
    };
    answer.error = attempt(submit);
    // Slurm refuses a whole array that is over the limit. The next count shows what is still
    // missing.
    if (submit.count > 1 && slurm::is_submit_limit(answer.error))
      answer.error = attempt({1, submit.partition, submit.own_address, submit.avoided});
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
  inbox_.in_background([command] { repeat_if_unanswered([&] { slurm::run({command}); }); });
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
    const auto failure = failure_of([&] { queue::move_job(mover_, id_, ledger, again); });
    inbox_.post(event::Continued{failure.value_or("")});
  });
}

void SlurmRequests::make(const action::CancelJob&) {
  inbox_.in_background([this] {
    if (const auto job = queue::RecordAccess(record_).batch_job())
      repeat_if_unanswered([&] { slurm::cancel(*job); });
  });
}

}  // namespace sgang::supervisor
