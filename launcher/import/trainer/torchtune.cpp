#include "launcher/import/trainer/torchtune.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"

namespace sgang::import {
namespace {

// torchtune-llama3.2-1b has its configs under llama3_2/1B.
std::string model_of(const Node& runtime) {
  Words parts = split(runtime.text, '-');
  if (parts.size() != 3) {
    runtime.location.refuse(
        "`tune run` alone takes its model from a runtime's name, such as torchtune-llama3.2-1b; "
        "give the recipe and its config in the command");
  }
  std::ranges::replace(parts[1], '.', '_');
  for (char& c : parts[2]) c = static_cast<char>(std::toupper(static_cast<unsigned char>(c)));
  return parts[1] + "/" + parts[2];
}

}  // namespace

Words torchtune_command(const TuneJob& job) {
  const auto has = [&](std::string_view setting) {
    return std::ranges::any_of(job.args, [&](const std::string& word) {
      return lower(word).find(setting) != std::string::npos;
    });
  };
  const bool quantized = has("model.quantize_base=true") && !has("model.use_dora=true");
  const bool adapts = quantized || has("model.lora_attn_modules");
  if (adapts && job.nodes > 1) job.runtime.location.refuse("torchtune runs LoRA on one node only");
  const bool single = job.nodes == 1 && (job.processes == 1 || job.gpus == 1);

  Words command{"tune", "run"};
  if (job.nodes > 1 || job.processes > 1)
    command.emplace_back("--rdzv_endpoint=$(PET_MASTER_ADDR):$(PET_MASTER_PORT)");
  command.push_back(fmt::format("{}_finetune_{}", adapts ? "lora" : "full",
                                single ? "single_device" : "distributed"));
  command.emplace_back("--config");
  const char* const method = quantized ? "qlora" : adapts ? "lora" : "full";
  const char* const shape = single ? "_single_device" : job.nodes > 1 ? "_multinode" : "";
  command.push_back(fmt::format("{}_{}{}", model_of(job.runtime), method, shape));
  // These say where the initializers have put the model.
  std::ranges::copy_if(job.usual, std::back_inserter(command), [](const std::string& word) {
    return is_one_of("output_dir tokenizer.path tokenizer.merges_file checkpointer.checkpoint_dir",
                     word.substr(0, word.find('=')));
  });
  return command;
}

}  // namespace sgang::import
