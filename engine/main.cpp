// sgang-engine: one rank of the built-in engine. `sgang` starts it with a Config in the
// environment. With --check it only says whether that job could start.

#include <csignal>

#include "base/text.h"
#include "comm/core/staging.h"
#include "comm/core/timeline.h"
#include "comm/nccl/backend.h"
#include "comm/ucx/backend.h"
#include "engine/cpu/threads.h"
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

std::unique_ptr<comm::Backend> make_transport(const Config& config, cuda::Device* gpu) {
  // Parameter servers have no GPU, which NCCL needs at both ends.
  if (gpu != nullptr && config.train.strategy != "ps") return comm::make_nccl_backend(*gpu);
  comm::UcxOptions options{.background_progress = config.threads > 1};
  if (const auto text = get_env("SGANG_STALL_WARNING")) {
    const auto seconds =
        to_number<uint32_t>(text->substr(0, text->size() - (text->ends_with('s') ? 1 : 0)));
    if (!seconds || *seconds == 0)
      throw InputError("SGANG_STALL_WARNING must be seconds above zero, such as 30s, not {}",
                       quote(*text));
    options.stall_warning = std::chrono::seconds(*seconds);
  }
  auto backend = comm::make_ucx_backend(options);
  return gpu != nullptr ? comm::with_staging(std::move(backend), *gpu) : std::move(backend);
}

std::unique_ptr<comm::Backend> with_any_timeline(std::unique_ptr<comm::Backend> backend,
                                                 const comm::Identity& self) {
  const auto directory = get_env("SGANG_TIMELINE");
  if (!directory) return backend;
  std::error_code error;
  fs::create_directories(*directory, error);
  if (error) throw InputError("SGANG_TIMELINE: cannot create {}: {}", *directory, error.message());
  return comm::with_timeline(std::move(backend),
                             fmt::format("{}/{}.{}.json", *directory, self.name, unix_ms()));
}

int train(Config config) {
  // Only a flag is set. The ranks then agree on a step to save at.
  for (const int number : {SIGTERM, SIGINT}) {
    std::signal(number, [](int) { comm::request_stop(); });
  }
  const comm::Identity self = comm::Identity::from_environment();
  const Hardware hardware(config);
  const auto membership = comm::make_membership(
      with_any_timeline(make_transport(config, hardware.gpu.get()), self), self);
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
