// sgang-engine: one rank of the built-in engine. `sgang` starts it with a Config in the
// environment. With --check it only says whether that job could start.

#include <csignal>

#include "base/text.h"
#include "comm/core/timeline.h"
#include "comm/ucx/backend.h"
#include "engine/model/threads.h"
#include "engine/train/trainer.h"
#include "engine/zoo/zoo.h"

namespace sgang::engine {
namespace {

struct Job {
  explicit Job(Config given)
      : config(std::move(given)),
        data(load_idx(config.train.data, config.train.classes)),
        model(zoo::make_model(config.train, data.train->shape())),
        strategy(make_strategy(config.train, model->units())) {
    config.settings["train.data"] = data.train->fingerprint();
  }

  Config config;
  Data data;
  std::unique_ptr<Model> model;
  std::unique_ptr<Strategy> strategy;
};

// A refusal goes to standard output: the job file's key that is at fault, and then the cause.
int check(Config config) {
  const char* key = "train.data";
  try {
    const Job job(std::move(config));
    if (!job.data.test) {
      log_line(fmt::format("warning: {} has no t10k-* files, so nothing will be evaluated",
                           job.config.train.data));
    }
    if (job.config.checkpoint.dir.empty()) return 0;
    key = "train";
    require_resumable(job.config, *job.strategy);
    return 0;
  } catch (const InputError& error) {
    fmt::print("{}\n{}\n", key, error.what());
    return exit_bad_input;
  }
}

std::unique_ptr<comm::Backend> make_backend(const Config& config, const comm::Identity& self) {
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
  const auto membership = comm::make_membership(make_backend(config, self), self);
  try {
    use_threads(config.threads);
    const Job job(std::move(config));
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
