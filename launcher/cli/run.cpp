#include "launcher/cli/run.h"

#include "base/error.h"

namespace sgang::cli {
namespace {

constexpr std::string_view run_help =
    R"(Run a command as srun would, or a job file, in the foreground
Usage: sgang run [OPTIONS] [--] COMMAND [ARGUMENT...]
       sgang run [OPTIONS] FILE [-- COMMAND [ARGUMENT...]]

Options:
  srun's own, such as -N2 or --gpus-per-node=4; see `srun --help`
  --framework F     Give each task the variables of pytorch, tensorflow, deepspeed,
                    horovod, mpi, lightning or jax
  --set KEY=VALUE   Override a key of FILE, as in train.epochs=5
  --resume          Continue from the checkpoint although settings changed
  --fresh           Move old checkpoints aside and start again

Examples:
  sgang run -N2 --ntasks-per-node=4 --framework pytorch python train.py
  sgang run horovodrun -np 4 -H a:2,b:2 python train.py
  sgang run --label job.yaml
)";

}  // namespace

int run(const std::vector<std::string>& words) {
  RunArguments arguments = read_run_arguments(words);
  if (arguments.help) {
    fmt::print("{}", run_help);
    return 0;
  }
  if (!arguments.job.files.empty()) return run_job(std::move(arguments));
  if (arguments.job.resume || arguments.job.fresh || !arguments.job.overrides.empty()) {
    throw InputError("--set, --resume and --fresh are for a job file");
  }
  return run_step(std::move(arguments));
}

}  // namespace sgang::cli
