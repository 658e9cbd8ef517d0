#include "job.h"

#include <ranges>

#include "base/text.h"
#include "cuda/api/platform.h"
#include "engine/onednn/compute.h"
#include "engine/pretrained/pretrained.h"
#include "engine/train/continuation.h"
#include "engine/zoo/zoo.h"

namespace sgang::engine {

Hardware::Hardware(const Config& config) : host(make_host_compute()) {
  if (!config.gpu) return;
  const fs::path modules = fs::canonical("/proc/self/exe").parent_path() / "../../lib/sgang";
  // An index among the GPUs that this rank sees. Without Slurm, nothing has shared them out.
  const std::string given =
      get_env("SGANG_GPUS").value_or(get_env("SGANG_LOCAL_RANK").value_or(""));
  const int own = to_number<int>(given.substr(0, given.find(','))).value_or(0);
  try {
    const std::string runtime = (modules / "libsgang_cuda.so").lexically_normal();
    if (const int count = cuda::count_devices(runtime); own >= count) {
      throw cuda::Error(fmt::format("its own would be number {}, and CUDA finds {}", own, count));
    }
    gpu = cuda::open_device(runtime, own);
    const std::string kernels = (modules / "libsgang_cuda_compute.so").lexically_normal();
    on_gpu = cuda::open_compute(kernels, *gpu);
    description = cuda::describe_platform(kernels);
  } catch (const cuda::Error& error) {
    throw InputError(
        "the job asks for a GPU, and this rank cannot use one: {}; set gpus: 0 to train on CPUs",
        error.what());
  }
}

void Job::read_pretrained_settings() {
  BertConfig& bert = config.train.bert;
  if (!bert.pretrained.empty()) bert = with_pretrained_settings(bert);
  // As if the job had said it.
  if (bert.pretrained_dropout && bert.dropout != BertConfig().dropout) {
    config.settings["train.bert.dropout"] = fmt::format("{}", bert.dropout);
  }
}

KnownData Job::known_data() const {
  KnownData known;
  if (config.checkpoint.dir.empty()) return known;
  const auto entries = checkpoint::Directory(config.checkpoint.dir).committed();
  for (const checkpoint::Entry& entry : std::views::reverse(entries)) {
    try {
      checkpoint::Manifest manifest = checkpoint::read_manifest(entry.path);
      return {manifest.settings["train.data"], manifest.files[classes_file]};
    } catch (const Error&) {
      // It is reported when the weights are loaded.
      continue;
    }
  }
  return known;
}

void Job::read_data(const fs::path& cache) {
  data = load_data(config.train, cache, known_data());
  describe_data(config, data.train->fingerprint(), data.train->size());
  const BertConfig& bert = config.train.bert;
  if (bert.embeddings != 0 && data.vocabulary.size() > bert.embeddings) {
    throw InputError("{} has {} tokens, and the model has room for {}", bert.vocabulary,
                     data.vocabulary.size(), bert.embeddings);
  }
  if (config.train.model.kind == ModelKind::bert)
    config.files = describe_bert(bert, data.vocabulary);
  if (!data.vocabulary.empty()) config.files[vocabulary_file] = join(data.vocabulary, "\n") + '\n';
  if (!data.classes.empty()) config.files[classes_file] = join(data.classes, "\n") + '\n';
}

void Job::make_model(Processors processors) {
  zoo = zoo::open(processors.model, config.train, data.train->shape(), data.vocabulary);
  model = zoo::make_model(*zoo, config.train);
  strategy = make_strategy(config.train, model->units(), processors);
}

}  // namespace sgang::engine
