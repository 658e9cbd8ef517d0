// sgang-engine: one rank of the built-in engine. `sgang` starts it with a Config in the
// environment. With --check it only says whether that job could start.

#include <csignal>

#include "base/text.h"
#include "engine/cpu/threads.h"
#include "engine/network/backend.h"
#include "engine/pretrained/pretrained.h"
#include "engine/train/trainer.h"
#include "job.h"

namespace sgang::engine {
namespace {

// A refusal goes to standard output: the job file's key that is at fault, and then the cause.
int check(Config given) {
  const Hardware hardware(given);
  Job job(std::move(given));
  const TrainConfig& train = job.config.train;
  const char* key = "train.bert.pretrained";
  try {
    job.read_pretrained_settings();
    key = "train.data";
    if (!check_data(train)) return 0;
    job.read_data({});
    if (!job.data.test) {
      log_line(
          fmt::format("warning: {} has no test data, so nothing will be evaluated", train.data));
    }
    key = "train.model";
    job.make_model(hardware.processors());
    key = "train.bert.pretrained";
    if (!train.bert.pretrained.empty()) {
      const auto missing =
          check_pretrained(train.bert.pretrained, job.strategy->portion().tensors());
      if (!missing.empty()) {
        log_line(fmt::format("warning: these start untrained, since {} lacks them: {}",
                             train.bert.pretrained, join(missing, ", ")));
      }
    }
    key = "train";
    if (!job.config.checkpoint.dir.empty()) require_resumable(job.config, *job.strategy);
    return 0;
  } catch (const InputError& error) {
    if (!train.test_data.empty() && std::string_view(error.what()).starts_with(train.test_data))
      key = "train.test_data";
    fmt::print("{}\n{}\n", key, error.what());
    return exit_bad_input;
  }
}

int train(Config config) {
  // Only a flag is set. The ranks then agree on a step to save at.
  for (const int number : {SIGTERM, SIGINT}) {
    std::signal(number, [](int) { comm::request_stop(); });
  }
  const comm::Identity self = comm::Identity::from_environment();
  const Hardware hardware(config);
  // Parameter servers have no GPU, which NCCL needs at both ends.
  const auto membership = comm::make_membership(
      make_backend(self, hardware.gpu.get(), config.train.strategy != "ps", config.threads > 1),
      self);
  try {
    use_threads(config.threads);
    Job job(std::move(config));
    job.read_pretrained_settings();
    job.read_data(fs::path(job.config.checkpoint.dir) / "data-cache");
    job.make_model(hardware.processors());
    Trainer trainer(job.config, job.data, *job.model, *job.strategy, *membership);
    return trainer.run() == Outcome::stopped ? exit_resumable : 0;
  } catch (const InputError& error) {
    membership->report(protocol::Failed{error.what()});
    throw;
  }
}

}  // namespace
}  // namespace sgang::engine

int main(int argc, char** argv) {
  using namespace sgang;
  try {
    const auto text = get_env(engine::config_variable);
    if (!text) throw InputError("this program is started by sgang; see `sgang engine --help`");
    const bool only_check = argc > 1 && std::string_view(argv[1]) == "--check";
    return (only_check ? engine::check : engine::train)(engine::decode_config(*text));
  } catch (const InputError& error) {
    log_line(error.what());
    return exit_bad_input;
  } catch (const std::exception& error) {
    log_line(error.what());
    return exit_failure;
  }
}
