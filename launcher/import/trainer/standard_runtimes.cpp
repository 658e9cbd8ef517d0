#include "launcher/import/trainer/standard_runtimes.h"

#include <map>

#include "base/text.h"

namespace sgang::import {
namespace {

std::string trainers_image(std::string_view name) {
  return fmt::format("ghcr.io/kubeflow/trainer/{}:v2.3.0", name);
}

// `more` has further keys of its one container, each after a comma.
std::string replicated_job(std::string_view name, std::string_view step, std::string_view image,
                           std::string_view more = "") {
  return fmt::format(
      "{{name: {}, template: {{metadata: {{labels: {{trainer.kubeflow.org/trainjob-ancestor-step: "
      "'{}'}}}}, spec: {{template: {{spec: {{containers: [{{name: {}, image: '{}'{}}}]}}}}}}}}}}",
      name, step, step.ends_with("initializer") ? step : "node", image, more);
}

std::string runtime_text(std::string_view policy, const Words& jobs, std::string_view more = "") {
  return fmt::format("{{mlPolicy: {{{}}}, template: {{spec: {{replicatedJobs: [{}]{}}}}}}}", policy,
                     join(jobs, ", "), more);
}

std::string nodes_runtime(const std::string& framework, const std::string& image) {
  return runtime_text(framework + ": {}", {replicated_job("node", "trainer", image)});
}

std::string mpi_runtime(const std::string& image) {
  return runtime_text(
      "mpi: {runLauncherAsNode: true}",
      {replicated_job("node", "", image), replicated_job("launcher", "trainer", image)});
}

std::string torchtune_runtime(std::string_view model, std::string_view config,
                              std::string_view tokenizer) {
  const std::string mounts = ", volumeMounts: [{name: initializer, mountPath: /workspace}]";
  const auto initializer = [&](const char* name, std::string_view source) {
    return replicated_job(
        name, name, trainers_image(name),
        fmt::format(", env: [{{name: STORAGE_URI, value: 'hf://{}'}}]{}", source, mounts));
  };
  const std::string trainer = fmt::format(
      ", command: [tune, run, '--rdzv_endpoint=$(PET_MASTER_ADDR):$(PET_MASTER_PORT)', "
      "full_finetune_distributed, --config, {}_full, dataset=torchtune.datasets.instruct_dataset, "
      "dataset.source=parquet, dataset.data_dir=/workspace/dataset/data, "
      "output_dir=/workspace/output, {}, checkpointer.checkpoint_dir=/workspace/model], "
      "resources: {{limits: {{nvidia.com/gpu: 2}}}}{}",
      config, tokenizer, mounts);
  return runtime_text(
      "torch: {}",
      {initializer("dataset-initializer", "tatsu-lab/alpaca"),
       initializer("model-initializer", model),
       replicated_job("node", "trainer", trainers_image("torchtune-trainer"), trainer)},
      ", volumeClaimPolicies: [{templates: [{metadata: {name: initializer}}]}]");
}

void place_at(Node& node, const Location& where) {
  node.location = node.key_location = where;
  for (Node& child : node.children) place_at(child, where);
}

}  // namespace

Node standard_runtime(const Node& name) {
  const std::string llama = "tokenizer.path=/workspace/model/original/tokenizer.model";
  const std::map<std::string, std::string> runtimes{
      {"torch-distributed",
       nodes_runtime("torch", "pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime")},
      {"jax-distributed", nodes_runtime("jax", "nvcr.io/nvidia/jax:25.10-py3")},
      {"xgboost-distributed", nodes_runtime("xgboost", trainers_image("xgboost-runtime"))},
      {"deepspeed-distributed", mpi_runtime(trainers_image("deepspeed-runtime"))},
      {"mlx-distributed", mpi_runtime(trainers_image("mlx-runtime"))},
      {"torchtune-llama3.2-1b",
       torchtune_runtime("meta-llama/Llama-3.2-1B-Instruct", "llama3_2/1B", llama)},
      {"torchtune-llama3.2-3b",
       torchtune_runtime("meta-llama/Llama-3.2-3B-Instruct", "llama3_2/3B", llama)},
      {"torchtune-qwen2.5-1.5b",
       torchtune_runtime("Qwen/Qwen2.5-1.5B-Instruct", "qwen2_5/1.5B",
                         "tokenizer.path=/workspace/model/vocab.json, "
                         "tokenizer.merges_file=/workspace/model/merges.txt")}};
  if (name.text == "torch-distributed-with-cache") {
    name.location.refuse(
        "this runtime's data cache is a service in Kubernetes; use torch-distributed, and read the "
        "data from a volume");
  }
  if (name.text == "flux-distributed")
    name.location.refuse("Flux cannot be honoured: Slurm starts the ranks; use a runtime with mpi");
  const auto found = runtimes.find(name.text);
  if (found == runtimes.end()) {
    Words names;
    for (const auto& [known, text] : runtimes) names.push_back(known);
    name.location.refuse(
        "no file has the ClusterTrainingRuntime {}; name its file beside this one, or take a "
        "standard one: {}",
        quote(name.text), suggest(name.text, names));
  }
  Node spec = yaml::parse(found->second, name.text);
  place_at(spec, name.location);
  return spec;
}

}  // namespace sgang::import
