#include "launcher/provenance/variables.h"

#include <algorithm>

#include "base/text.h"
#include "launcher/job/expand.h"
#include "launcher/job/word_list.h"
#include "launcher/store/environment.h"

namespace sgang::provenance {
namespace {

size_t end_of_name(std::string_view text, size_t at) {
  while (at < text.size() &&
         (std::isalnum(static_cast<unsigned char>(text[at])) != 0 || text[at] == '_')) {
    ++at;
  }
  return at;
}

}  // namespace

bool affects_result(const std::string& variable) {
  constexpr std::string_view fabric =
      "NCCL_* TORCH_NCCL_* RCCL_* UCX_* UCC_* GLOO_* TP_SOCKET_IFNAME FI_* OMPI_MCA_* I_MPI_* "
      "MPICH_* NVSHMEM_* HOROVOD_* MASTER_ADDR MASTER_PORT";
  constexpr std::string_view logging =
      "LOGLEVEL LOG_LEVEL LOG_DIR LOG_FILE LOG_FORMAT LOG_EVERY LOG_INTERVAL LOGGING_* RUST_LOG "
      "VERBOSE GLOG_* TF_CPP_* TORCH_LOGS TORCH_DISTRIBUTED_DEBUG TORCH_SHOW_* "
      "TQDM_* WANDB_* MLFLOW_* COMET_* NEPTUNE_* CLEARML_* PYTHONUNBUFFERED PYTHONFAULTHANDLER "
      "PYTHONWARNINGS HYDRA_FULL_ERROR CUDA_LAUNCH_BLOCKING HF_HUB_* TENSORBOARD_* "
      "PYTHONIOENCODING MPLBACKEND";
  constexpr std::string_view plumbing =
      "OMP_* XDG_* TORCH_EXTENSIONS_DIR HUGGING_FACE_HUB_TOKEN "
      "TOKENIZERS_PARALLELISM PYTORCH_CUDA_ALLOC_CONF PYTORCH_ALLOC_CONF "
      "PYTHONDONTWRITEBYTECODE HF_HOME HF_DATASETS_CACHE TRANSFORMERS_CACHE "
      "TORCH_HOME HF_TOKEN HF_ENDPOINT MPLCONFIGDIR AWS_*";
  const std::string name = lower(variable);
  const auto endings = {
      "_log_level", "_loglevel", "_verbosity",   "_proxy",         "_cache_dir",   "api_key",
      "_secret",    "password",  "access_token", "_num_threads",   "_max_threads", "_offline",
      "_log_dir",   "_log_file", "_warnings",    "_progress_bars", "_credentials"};
  // Arena tells a job its size by these two.
  if (variable == "workers" || variable == "gpus") return false;
  return !store::belongs_to_allocation(variable) && !spec::is_one_of(fabric, variable) &&
         !spec::is_one_of(logging, variable) && !spec::is_one_of(plumbing, variable) &&
         std::ranges::none_of(endings, [&](const char* ending) { return name.ends_with(ending); });
}

bool locates_tools(const std::string& variable) {
  return spec::is_one_of(
      "PATH HOME USER SHELL LANG LC_* LD_LIBRARY_PATH PYTHONPATH CONDA* "
      "VIRTUAL_ENV MODULE* LMOD_* XDG_*",
      variable);
}

std::set<std::string> variables_read_by(std::string_view text) {
  std::set<std::string> names;
  for (const std::string_view lead : {"$", "environ[", "environ.get(", "getenv(", "oc.env:"}) {
    for (size_t at = 0; (at = text.find(lead, at)) != std::string_view::npos;) {
      const char* const before = lead == "$" ? "{" : "\"' \n";
      at = std::min(text.find_first_not_of(before, at + lead.size()), text.size());
      const std::string_view name = text.substr(at, end_of_name(text, at) - at);
      if (spec::is_variable_name(name)) names.emplace(name);
    }
  }
  return names;
}

std::string with_variables(std::string_view text, const process::Environment& environment) {
  std::string result;
  for (size_t at = 0; at < text.size(); ++at) {
    const std::string_view rest = text.substr(at);
    if (!rest.starts_with('$') && !rest.starts_with("~/")) {
      result += text[at];
      continue;
    }
    const bool braced = rest.starts_with("${");
    const size_t start = at + (braced ? 2 : 1);
    const size_t end = rest.starts_with('$') ? end_of_name(text, start) : start;
    const auto found = environment.find(
        rest.starts_with("~/") ? "HOME" : std::string(text.substr(start, end - start)));
    if (found == environment.end()) {
      result += text[at];
      continue;
    }
    result += found->second;
    at = braced && text.substr(end).starts_with('}') ? end : end - 1;
  }
  return result;
}

}  // namespace sgang::provenance
