#include "launcher/jobfile/deepspeed/deepspeed_keys.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "launcher/jobfile/deepspeed/deepspeed_file.h"

namespace sgang::spec {
namespace {

struct KeyGroup {
  std::string_view prefix;
  std::string_view names;
  std::string_view neutral;
};

// In place of a value: a feature that must not be enabled, and one that must not be given.
constexpr std::string_view when_disabled = "disabled";
constexpr std::string_view when_absent = "absent";
// The same for a key that splits the model: it must ask for one part.
constexpr std::string_view when_whole = "whole";

std::map<std::string, std::string_view> by_path(std::initializer_list<KeyGroup> groups) {
  std::map<std::string, std::string_view> paths;
  for (const KeyGroup& group : groups) {
    for (const std::string& name : split(group.names, ' ')) {
      paths.emplace(std::string(group.prefix) + name, group.neutral);
    }
  }
  return paths;
}

const std::map<std::string, std::string_view>& tuning_keys() {
  static const auto paths = by_path({
      {"",
       "activation_checkpointing aio checkpoint comet comms_logger compile csv_monitor datastates "
       "disable_allgather disable_python_gc dump_state flops_profiler fp32_allreduce "
       "gradient_predivide_factor "
       "graph_harvesting log_level memory_breakdown nebula prescale_gradients sparse_gradients "
       "steps_per_print tensorboard timers use_data_before_expert_parallelism vocabulary_size "
       "wall_clock_breakdown wandb zero_allow_untested_optimizer zero_force_ds_cpu_optimizer "
       "seq_parallel_communication_data_type"},
      {"optimizer.", "legacy_fusion"},
      {"optimizer.params.", "capturable foreach fused set_grad_none"},
      {"fp16.", "auto_cast"},
      {"bf16.", "check_grad_overflow immediate_grad_update"},
      {"bfloat16.", "check_grad_overflow immediate_grad_update"},
      {"zero_optimization.",
       "allgather_bucket_size allgather_partitions allgather_sequential contiguous_gradients "
       "cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory elastic_checkpoint "
       "enable_sanity_checks gather_16bit_weights_on_model_save ignore_unused_parameters "
       "leaf_module legacy_stage1 load_from_fp32_weights log_trace_cache_warnings "
       "max_live_parameters max_reuse_distance memory_efficient_linear "
       "mics_hierarchical_params_gather mics_shard_size model_persistence_threshold "
       "module_granularity_threshold overlap_comm override_module_apply "
       "param_persistence_threshold parameter_alignment pipeline_loading_checkpoint "
       "prefetch_bucket_size reduce_bucket_size reduce_scatter reflow "
       "retain_gpu_grad_partition_until_step round_robin_gradients "
       "save_muon_momentum_buffer_in_memory sub_group_size use_all_reduce_for_fetch_params "
       "use_multi_rank_bucket_allreduce zero_hpz_partition_size"},
      {"zero_optimization.stage3_",
       "allgather_sequential gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save "
       "max_live_parameters max_reuse_distance model_persistence_threshold "
       "module_granularity_threshold param_persistence_threshold prefetch_bucket_size "
       "use_all_reduce_for_fetch_params"},
      {"zero_optimization.offload_optimizer.",
       "buffer_count cpuadam_cores_perc fast_init nvme_path pin_memory pipeline_read "
       "pipeline_write ratio super_offload"},
      {"zero_optimization.offload_param.",
       "buffer_count buffer_size max_in_cpu nvme_path pin_memory"},
  });
  return paths;
}

// With the one value of each that asks for what the engine does.
const std::map<std::string, std::string_view>& result_keys() {
  static const auto paths = by_path({
      {"", "dataloader_drop_last deterministic_mode", "false"},
      {"", "managed_gradient_accumulation", "true"},
      {"", "gradient_allreduce_op", "mean"},
      {"", "sequence_parallel_size", "1"},
      {"",
       "amp autotuning curriculum_learning data_efficiency eigenvalue elasticity hybrid_engine "
       "progressive_layer_drop quantize_training torch_autocast",
       when_disabled},
      {"", "sparse_attention", when_absent},
      {"", "compression_training expert_parallel weight_quantization", when_disabled},
      {"", "pipeline tensor_parallel", when_whole},
      {"data_types.", "buffer_dtype grad_accum_dtype param_dtype", "fp32"},
      {"data_types.", "keep_in_fp32_modules", when_absent},
      {"optimizer.params.", "amsgrad maximize nesterov", "false"},
      {"optimizer.params.", "bias_correction fp32_optimizer_states", "true"},
      {"optimizer.params.", "dampening max_grad_norm", "0"},
      {"scheduler.params.", "last_batch_iteration", "-1"},
      {"fp16.", "consecutive_hysteresis fp16_master_weights_and_grads", "false"},
      {"bf16.", "bf16_master_weights_and_grads bf16_optimizer_states", "false"},
      {"bfloat16.", "bf16_master_weights_and_grads bf16_optimizer_states", "false"},
      {"zero_optimization.",
       "zero_quantized_gradients zero_quantized_nontrainable_weights zero_quantized_weights",
       "false"},
      {"zero_optimization.", "compute_grad_norm", "true"},
      {"zero_optimization.", "zenflow zeropp_loco_param", when_absent},
  });
  return paths;
}

bool splits_the_model(const Field& section) {
  return std::ranges::any_of(section.entries(), [](const Field& entry) {
    if (entry.is(yaml::Node::Kind::map)) return splits_the_model(entry);
    const std::string& key = entry.node().key;
    return (key == "stages" || key == "autotp_size" || key == "tp_size") &&
           !entry.is(yaml::Node::Kind::null) && !DeepSpeedFile::is_auto(entry) && entry.real() > 1;
  });
}

bool is_neutral(const Field& field, std::string_view neutral) {
  if (field.is(yaml::Node::Kind::null) || DeepSpeedFile::is_auto(field)) return true;
  if (neutral == when_absent) return false;
  if (neutral == when_whole) return !splits_the_model(field);
  if (neutral == when_disabled) {
    if (!field.is(yaml::Node::Kind::map)) return !field.boolean();
    const yaml::Node* const enabled = field.node().find("enabled");
    return enabled != nullptr ? is_neutral(Field(*enabled, field.path() + ".enabled"), "false")
                              : field.node().children.empty();
  }
  if (neutral == "true" || neutral == "false") return field.boolean() == (neutral == "true");
  if (const auto number = parse_real(neutral)) return field.real() == number;
  return lower(field.text()) == neutral;
}

}  // namespace

bool only_tunes(const std::string& path) { return tuning_keys().contains(path); }

bool require_neutral(const Field& field) {
  const auto known = result_keys().find(field.path());
  if (known == result_keys().end()) return false;
  const std::string_view neutral = known->second;
  if (is_neutral(field, neutral)) return true;
  const std::string& key = field.node().key;
  field.node().key_location.refuse(
      "{} changes the result, and the engine {}; {}", field.path(),
      neutral == when_disabled || neutral == when_absent || neutral == when_whole
          ? "does not have it"
          : fmt::format("trains only as with {}", neutral),
      key == "max_grad_norm"        ? "use gradient_clipping"
      : key == "deterministic_mode" ? "use train.reproducible"
                                    : "remove it, or run DeepSpeed itself as a command");
}

std::vector<std::string> unread_keys_in(const std::string& prefix) {
  std::set<std::string> names;
  for (const auto* paths : {&tuning_keys(), &result_keys()}) {
    for (const auto& entry : *paths) {
      const std::string& path = entry.first;
      if (path.starts_with(prefix)) names.insert(split(path.substr(prefix.size()), '.').front());
    }
  }
  return {names.begin(), names.end()};
}

}  // namespace sgang::spec
