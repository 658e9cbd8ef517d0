// sgang-engine: one rank of the built-in engine. `sgang` starts it with a Config in the
// environment. With --check it only says whether that job could start.

#include <csignal>

#include "base/outage.h"
#include "base/text.h"
#include "comm/protocol/variables.h"
#include "engine/cpu/threads.h"
#include "engine/network/backend.h"
#include "engine/pretrained/pretrained.h"
#include "engine/train/continuation.h"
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
    const auto require_fit = [&] {
      key = "train";
      if (job.config.checkpoint.dir.empty()) return;
      if (checkpoint::is_committed(job.config.checkpoint.dir) ||
          !checkpoint::Directory(job.config.checkpoint.dir).committed().empty()) {
        if (!train.has_own_model() || fs::exists(train.model.library)) describe_origins(job.config);
        require_resumable(job.config, job.strategy.get());
      }
    };
    // Large data is left to the nodes, and the other settings are compared without it.
    if (!check_data(train, job.known_data())) return require_fit(), 0;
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
    require_fit();
    return 0;
  } catch (const InputError& error) {
    if (!train.test_data.empty() && std::string_view(error.what()).starts_with(train.test_data))
      key = "train.test_data";
    fmt::print("{}\n{}\n", key, error.what());
    return exit_bad_input;
  }
}

// Whether an earlier rank of this job may have saved.
bool follows_another(const comm::Identity& self) {
  const auto number = [](const char* name) {
    return to_number<uint64_t>(get_env(name).value_or("")).value_or(0);
  };
  return self.agent >= 0 &&
         (number("SGANG_RESTART_COUNT") > 0 || self.id > number("SGANG_WORLD_SIZE"));
}

void prepare(Job& job, const Hardware& hardware) {
  const TrainConfig& train = job.config.train;
  std::vector<fs::path> inputs;
  for (const std::string& path : {train.data, train.test_data, train.bert.pretrained,
                                  train.bert.vocabulary, train.model.library}) {
    if (!path.empty()) inputs.emplace_back(path);
  }
  try {
    read_inputs(inputs, [&] {
      job.read_pretrained_settings();
      job.read_data(fs::path(job.config.checkpoint.dir) / "data-cache");
      if (!job.model) job.make_model(hardware.processors());
      describe_origins(job.config);
    });
  } catch (const Unreachable& error) {
    // Another start would only wait as long again.
    throw InputError("{}", error.what());
  }
  describe_processor(job.config, hardware.description);
}

int train(Config config) {
  // Only a flag is set. The ranks then agree on a step to save at.
  for (const int number : {SIGTERM, SIGINT}) {
    std::signal(number, [](int) { comm::request_stop(); });
  }
  std::signal(SIGUSR1, [](int) { comm::save_requested = true; });
  comm::Identity self = comm::Identity::from_agent().value_or(comm::Identity::from_environment());
  if (self.agent < 0 && get_env(protocol::variables::agent_socket))
    throw Error("the rank's agent has turned the engine away");
  const Hardware hardware(config);
  // Parameter servers have no GPU, which NCCL needs at both ends.
  auto backend = make_backend(self, hardware.gpu.get(), config.train.strategy != StrategyKind::ps,
                              config.threads > 1);
  const auto membership = comm::make_membership(std::move(backend), self);
  try {
    use_threads(config.threads);
    Job job(std::move(config));
    if (follows_another(self)) await_directory(job.config.checkpoint.dir);
    prepare(job, hardware);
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
