#include <algorithm>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "engine/pretrained/pretrained.h"
#include "engine/pretrained/tokenizer.h"

namespace sgang::engine {
namespace {

void require_plain_bert(const SettingsFile& file) {
  const JsonNode& root = file.root();
  file.require(root, "model_type", "bert");
  file.require(root, "hidden_act", "gelu");
  file.require(root, "position_embedding_type", "absolute");
  file.require(root, "tie_word_embeddings", "true");
  file.require(root, "is_decoder", "false");
  file.require(root, "add_cross_attention", "false");
  for (const std::string_view key : {"auto_map", "pruned_heads", "quantization_config"}) {
    if (const JsonNode* const node = file.find(key); node != nullptr && !node->children.empty()) {
      file.refuse(*node, fmt::format("{} makes another model than the engine's bert", key));
    }
  }
}

double dropout_in(const SettingsFile& file) {
  constexpr std::string_view hidden = "hidden_dropout_prob";
  constexpr std::string_view attention = "attention_probs_dropout_prob";
  const double rate = file.real(file.root(), hidden).value_or(0.1);
  const double other = file.real(file.root(), attention).value_or(0.1);
  if (rate == other && rate >= 0 && rate < 1) return rate;
  file.refuse(*file.find(file.find(hidden) != nullptr ? hidden : attention),
              fmt::format("{} is {} and {} is {}, but the engine's bert has one rate, below 1; set "
                          "train.bert.dropout",
                          hidden, rate, attention, other));
}

}  // namespace

BertConfig with_pretrained_settings(BertConfig config) {
  const fs::path folder = config.pretrained;
  const fs::path path = folder / "config.json";
  if (!fs::is_regular_file(path)) {
    throw InputError(
        "{} has no config.json; train.bert.pretrained is a folder that holds a "
        "Hugging Face model, as `hf download NAME --local-dir DIR` or `sgang checkpoint export "
        "CHECKPOINTS DIR/` makes one",
        folder.native());
  }
  const SettingsFile file(path);
  require_plain_bert(file);
  // The defaults are Hugging Face's.
  const auto size = [&](const char* key, uint64_t otherwise) {
    const JsonNode* const value = file.find(key);
    return value != nullptr ? file.whole(*value, 1, 1 << 24) : otherwise;
  };
  config.layers = size("num_hidden_layers", 12);
  config.heads = size("num_attention_heads", 12);
  config.hidden = size("hidden_size", 768);
  config.feed_forward = size("intermediate_size", 3072);
  config.embeddings = size("vocab_size", 30522);
  config.positions = size("max_position_embeddings", 512);
  config.kinds = size("type_vocab_size", 2);
  config.epsilon = file.real(file.root(), "layer_norm_eps").value_or(1e-12);
  if (config.epsilon <= 0)
    file.refuse(*file.find("layer_norm_eps"), "layer_norm_eps must be above 0");
  if (config.pretrained_dropout) config.dropout = dropout_in(file);
  if (config.sequence > config.positions) {
    throw InputError("train.bert.sequence is {}, and {} has only {} positions", config.sequence,
                     path.native(), config.positions);
  }
  read_tokenizer(file, config);
  return config;
}

std::map<std::string, std::string> describe_bert(const BertConfig& config,
                                                 const std::vector<std::string>& vocabulary) {
  const uint64_t positions = std::max(config.positions, config.sequence);
  const Json model{{"architectures", {"BertForMaskedLM"}},
                   {"model_type", "bert"},
                   {"vocab_size", std::max<uint64_t>(config.embeddings, vocabulary.size())},
                   {"hidden_size", config.hidden},
                   {"num_hidden_layers", config.layers},
                   {"num_attention_heads", config.heads},
                   {"intermediate_size", config.feed_forward},
                   {"hidden_act", "gelu"},
                   {"hidden_dropout_prob", config.dropout},
                   {"attention_probs_dropout_prob", config.dropout},
                   {"max_position_embeddings", positions},
                   {"type_vocab_size", config.kinds},
                   {"layer_norm_eps", config.epsilon},
                   {"pad_token_id", std::ranges::find(vocabulary, "[PAD]") - vocabulary.begin()}};
  return {{"config.json", dump_json(model, 2) + '\n'},
          {"tokenizer_config.json", describe_tokenizer(config, vocabulary)}};
}

}  // namespace sgang::engine
