#include <algorithm>

#include "base/json.h"
#include "base/text.h"
#include "engine/pretrained/pretrained.h"

namespace sgang::engine {
namespace {

Json read_object(const fs::path& path) {
  try {
    Json json = parse_json(read_file(path, size_t{16} << 20));
    if (!json.is_object()) throw Error("it must hold a JSON object");
    return json;
  } catch (const Error& error) {
    throw InputError("{}: {}", path.native(), error.what());
  }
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
  const Json json = read_object(path);
  const std::vector<std::pair<const char*, Json>> fixed{{"model_type", "bert"},
                                                        {"hidden_act", "gelu"},
                                                        {"position_embedding_type", "absolute"},
                                                        {"tie_word_embeddings", true},
                                                        {"is_decoder", false}};
  for (const auto& [key, value] : fixed) {
    if (json.value(key, value) == value) continue;
    throw InputError("{}: {} is {}, and the engine's bert has only {}", path.native(), key,
                     dump_json(json[key]), dump_json(value));
  }
  // The defaults are Hugging Face's.
  const auto size = [&](const char* key, uint64_t otherwise) {
    const Json value = json.value(key, Json(otherwise));
    if (!value.is_number_unsigned() || value == 0 || value > 1 << 24) {
      throw InputError("{}: {} must be a whole number from 1 to 16777216, not {}", path.native(),
                       key, dump_json(value));
    }
    return value.get<uint64_t>();
  };
  config.layers = size("num_hidden_layers", 12);
  config.heads = size("num_attention_heads", 12);
  config.hidden = size("hidden_size", 768);
  config.feed_forward = size("intermediate_size", 3072);
  config.embeddings = size("vocab_size", 30522);
  config.positions = size("max_position_embeddings", 512);
  config.kinds = size("type_vocab_size", 2);
  const Json epsilon = json.value("layer_norm_eps", Json(1e-12));
  if (!epsilon.is_number() || epsilon <= 0)
    throw InputError("{}: layer_norm_eps must be above 0", path.native());
  config.epsilon = epsilon.get<double>();
  if (config.sequence > config.positions) {
    throw InputError("train.bert.sequence is {}, and {} has only {} positions", config.sequence,
                     path.native(), config.positions);
  }

  config.vocabulary = folder / "vocab.txt";
  const fs::path tokenizer = folder / "tokenizer_config.json";
  config.lowercase =
      !fs::exists(tokenizer) || read_object(tokenizer).value("do_lower_case", Json(true)) != false;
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
  const Json tokenizer{{"tokenizer_class", "BertTokenizer"},
                       {"do_lower_case", config.lowercase},
                       {"model_max_length", positions}};
  return {{"config.json", dump_json(model, 2) + '\n'},
          {"tokenizer_config.json", dump_json(tokenizer, 2) + '\n'}};
}

}  // namespace sgang::engine
