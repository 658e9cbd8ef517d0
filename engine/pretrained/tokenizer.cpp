#include "engine/pretrained/tokenizer.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/error.h"
#include "base/json.h"
#include "base/text.h"
#include "engine/data/wordpiece.h"
#include "engine/data/words.h"

namespace sgang::engine {
namespace {

constexpr uint64_t highest_id = (1 << 24) - 1;

// A token is written as its text, or as an object with that as its "content".
std::string_view token_text(const JsonNode& token) {
  const JsonNode* const content = token.find("content");
  return content != nullptr ? content->text : token.text;
}

class TokenizerFiles {
 public:
  TokenizerFiles(const SettingsFile& model, BertConfig& config)
      : folder_(model.path().parent_path()),
        settings_(folder_ / "tokenizer_config.json"),
        whole_(folder_ / "tokenizer.json"),
        config_(config),
        tokenizer_(config.tokenizer) {
    read_class(settings_.find("tokenizer_class") != nullptr ? settings_ : model);
  }

  void read() {
    if (whole_.exists()) require_word_pieces();
    config_.lowercase = option("do_lower_case", "lowercase", true);
    tokenizer_.split_ideographs = option("tokenize_chinese_chars", "handle_chinese_chars", true);
    const bool strip = option("strip_accents", "strip_accents", config_.lowercase);
    if (strip != config_.lowercase) tokenizer_.strip_accents = strip;
    settings_.require(settings_.root(), "do_basic_tokenize", "true");
    settings_.require(settings_.root(), "split_special_tokens", "false");
    read_pieces();
    read_added_tokens();
    require_no_other_whole_words();
  }

 private:
  void read_class(const SettingsFile& file) {
    if (const JsonNode* const code = settings_.find("auto_map")) {
      settings_.refuse(
          *code, "auto_map names a tokenizer with code of its own, and the engine has only BERT's");
    }
    const JsonNode* const node = file.find("tokenizer_class");
    if (node == nullptr) return;
    std::string_view name = node->text;
    if (name.ends_with("Fast")) name.remove_suffix(4);
    generic_ = (name == "PreTrainedTokenizer" || name == "TokenizersBackend") && whole_.exists();
    const auto same = {"BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer",
                       "MobileBertTokenizer"};
    if (generic_ || std::ranges::count(same, name) > 0) return;
    file.refuse(*node, fmt::format("tokenizer_class is {}, and the engine has only BertTokenizer",
                                   quote(node->text)));
  }

  const JsonNode& part(std::string_view name, std::string_view type) const {
    const JsonNode* const node = whole_.find(name);
    if (node == nullptr) {
      whole_.refuse(whole_.root(),
                    fmt::format("there is no {}, and the engine has only {}", name, type));
    }
    whole_.require(*node, "type", type);
    return *node;
  }

  void require_word_pieces() const {
    const JsonNode& model = part("model", "WordPiece");
    whole_.require(model, "unk_token", unknown_token);
    whole_.require(model, "continuing_subword_prefix", continuation);
    whole_.require(model, "max_input_chars_per_word", "100");
    if (const JsonNode* const merges = model.find("merges")) {
      whole_.refuse(*merges, "merges are for BPE, and the engine has only WordPiece");
    }
    whole_.require(part("normalizer", "BertNormalizer"), "clean_text", "true");
    part("pre_tokenizer", "BertPreTokenizer");
  }

  // BertTokenizer goes by tokenizer_config.json alone, and a generic class by tokenizer.json.
  bool option(std::string_view key, std::string_view in_normalizer, bool otherwise) const {
    const auto stated = settings_.flag(settings_.root(), key);
    if (!whole_.exists() || (stated && !generic_)) return stated.value_or(otherwise);
    const JsonNode& normalizer = *whole_.find("normalizer");
    const bool value = whole_.flag(normalizer, in_normalizer).value_or(otherwise);
    if (generic_ || value == otherwise) return value;
    whole_.refuse(
        *normalizer.find(in_normalizer),
        fmt::format("{} is {}, but transformers takes {} from tokenizer_config.json, where "
                    "it is {} by default; set it there",
                    in_normalizer, value, key, otherwise));
  }

  void read_pieces() {
    std::vector<std::string>& tokens = tokenizer_.tokens;
    const fs::path lines = folder_ / "vocab.txt";
    config_.vocabulary = whole_.exists() ? whole_.path() : lines;
    if (whole_.exists()) {
      read_numbered_pieces(lines);
    } else if (fs::exists(lines)) {
      tokens = read_vocabulary(lines);
    } else {
      throw InputError(
          "{} has neither tokenizer.json nor vocab.txt; save the tokenizer there with "
          "save_pretrained()",
          folder_.native());
    }
    tokenizer_.pieces = tokens.size();
    for (size_t id = 0; id < tokens.size(); ++id) ids_[tokens[id]] = id;
    for (const std::string_view token : special_tokens) {
      if (!ids_.contains(std::string(token))) {
        throw InputError("{} has no token {}, which BERT needs", config_.vocabulary, token);
      }
    }
  }

  void read_numbered_pieces(const fs::path& lines) {
    std::vector<std::string>& tokens = tokenizer_.tokens;
    const JsonNode& model = *whole_.find("model");
    const JsonNode* const vocabulary = model.find("vocab");
    if (vocabulary == nullptr) whole_.refuse(model, "the model has no vocab");
    for (const JsonNode& entry : vocabulary->children) {
      const uint64_t id = whole_.whole(entry, 0, config_.embeddings - 1);
      tokens.resize(std::max<size_t>(tokens.size(), id + 1));
      if (!tokens[id].empty())
        whole_.refuse(entry, fmt::format("{} has the same id", quote(tokens[id])));
      require_one_line(whole_, entry, entry.key);
      tokens[id] = entry.key;
    }
    // A token that vocab.txt has twice leaves its first id free, and has the later one.
    if (std::ranges::count(tokens, "") == 0 || !fs::exists(lines)) return;
    std::vector<std::string> listed = read_vocabulary(lines);
    const auto agree = [](const std::string& ours, const std::string& theirs) {
      return ours.empty() || ours == theirs;
    };
    if (std::ranges::equal(tokens, listed, agree)) tokens = std::move(listed);
  }

  static void require_one_line(const SettingsFile& file, const JsonNode& node,
                               std::string_view token) {
    if (token.find('\n') != std::string_view::npos)
      file.refuse(node, "a token cannot hold a line break");
  }

  void read_added_tokens() {
    if (const JsonNode* const listed = settings_.find("added_tokens_decoder")) {
      std::multimap<uint64_t, const JsonNode*> by_id;
      for (const JsonNode& token : listed->children) {
        const auto id = to_number<uint64_t>(token.key);
        if (!id) settings_.refuse(token, "the key of an added token must be its id");
        by_id.emplace(*id, &token);
      }
      for (const auto& [id, token] : by_id) add(settings_, *token, token_text(*token), id, false);
      return read_special_tokens(settings_);
    }
    if (const JsonNode* const listed = whole_.find("added_tokens")) {
      for (const JsonNode& token : listed->children) {
        const JsonNode* const id = token.find("id");
        if (id == nullptr) whole_.refuse(token, "this added token has no id");
        add(whole_, token, token_text(token), whole_.whole(*id, 0, highest_id), false);
      }
    }
    // The files of transformers before 4.34.
    const SettingsFile names(folder_ / "special_tokens_map.json");
    const SettingsFile older(folder_ / "added_tokens.json");
    std::unordered_set<std::string_view> special(special_tokens.begin(), special_tokens.end());
    for (const SettingsFile* file : {&settings_, &names}) {
      for (const JsonNode* token : special_tokens_in(*file)) special.insert(token_text(*token));
    }
    std::multimap<uint64_t, const JsonNode*> by_id;
    for (const JsonNode& entry : older.root().children)
      by_id.emplace(older.whole(entry, 0, highest_id), &entry);
    for (const auto& [id, entry] : by_id)
      add(older, *entry, entry->key, id, special.contains(entry->key));
    read_special_tokens(names);
    read_special_tokens(settings_);
  }

  static std::vector<const JsonNode*> special_tokens_in(const SettingsFile& file) {
    std::vector<const JsonNode*> tokens;
    for (const JsonNode& entry : file.root().children) {
      if (entry.key == "additional_special_tokens" || entry.key == "extra_special_tokens") {
        for (const JsonNode& token : entry.children) tokens.push_back(&token);
      } else if (entry.key.ends_with("_token") &&
                 (entry.kind == JsonNode::Kind::string || entry.kind == JsonNode::Kind::object)) {
        tokens.push_back(&entry);
      }
    }
    return tokens;
  }

  void read_special_tokens(const SettingsFile& file) {
    for (const JsonNode* token : special_tokens_in(file)) {
      const std::string_view text = token_text(*token);
      for (const std::string_view ours : special_tokens) {
        // "[MASK]" is the mask_token.
        if (token->key == lower(ours.substr(1, ours.size() - 2)) + "_token" && text != ours) {
          file.refuse(*token, fmt::format("{} is {}, and the engine's bert has only {}", token->key,
                                          quote(text), quote(ours)));
        }
      }
      add(file, *token, text, std::nullopt, true);
    }
  }

  // The first word on a token holds.
  void add(const SettingsFile& file, const JsonNode& node, std::string_view text,
           std::optional<uint64_t> id, bool special) {
    if (text.empty() || !whole_words_.emplace(text).second) return;
    require_one_line(file, node, text);
    file.require(node, "single_word", "false");
    const auto [known, is_new] = ids_.try_emplace(std::string(text), tokenizer_.tokens.size());
    if (is_new) tokenizer_.tokens.emplace_back(text);
    if (id && *id != known->second) {
      file.refuse(node, fmt::format("{} has the id {}, but the vocabulary gives it {}", quote(text),
                                    *id, known->second));
    }
    if (known->second >= config_.embeddings) {
      file.refuse(node, fmt::format("{} has the id {}, and the model has room for {} tokens; call "
                                    "resize_token_embeddings() and save it again",
                                    quote(text), known->second, config_.embeddings));
    }
    special = file.flag(node, "special").value_or(special);
    const bool normalized = file.flag(node, "normalized").value_or(!special);
    if (normalized || std::ranges::count(special_tokens, text) == 0) {
      tokenizer_.added.push_back({std::string(text), normalized, special});
    }
  }

  // Only the slow tokenizer of transformers 4 keeps these whole, so the folder has two meanings.
  void require_no_other_whole_words() const {
    const JsonNode* const words = settings_.find("never_split");
    if (words == nullptr) return;
    for (const JsonNode& word : words->children) {
      if (whole_words_.contains(word.text) || std::ranges::count(special_tokens, word.text) > 0)
        continue;
      settings_.refuse(
          word,
          fmt::format("never_split has {}, which only some releases of transformers keep whole; "
                      "add it with add_tokens(), or remove it",
                      quote(word.text)));
    }
  }

  fs::path folder_;
  const SettingsFile settings_;
  const SettingsFile whole_;  // tokenizer.json
  BertConfig& config_;
  TokenizerConfig& tokenizer_;
  bool generic_ = false;
  std::unordered_map<std::string, uint64_t> ids_;
  std::unordered_set<std::string> whole_words_;
};

}  // namespace

void read_tokenizer(const SettingsFile& model, BertConfig& config) {
  TokenizerFiles(model, config).read();
}

std::string describe_tokenizer(const BertConfig& config,
                               const std::vector<std::string>& vocabulary) {
  const TokenizerConfig& tokenizer = config.tokenizer;
  Json json{{"tokenizer_class", "BertTokenizer"},
            {"do_lower_case", config.lowercase},
            {"model_max_length", std::max(config.positions, config.sequence)}};
  if (tokenizer.strip_accents) json["strip_accents"] = *tokenizer.strip_accents;
  if (!tokenizer.split_ideographs) json["tokenize_chinese_chars"] = false;
  if (tokenizer.added.empty()) return dump_json(json, 2) + '\n';
  std::unordered_map<std::string_view, size_t> ids;
  for (size_t id = 0; id < vocabulary.size(); ++id) ids[vocabulary[id]] = id;
  auto& listed = (json["added_tokens_decoder"] = Json::object()).get_ref<Json::object_t&>();
  listed.reserve(tokenizer.added.size());
  for (const AddedToken& token : tokenizer.added) {
    // Inserting would search all the keys before it.
    listed.emplace_back(std::to_string(ids.at(token.text)), Json{{"content", token.text},
                                                                 {"normalized", token.normalized},
                                                                 {"special", token.special}});
  }
  return dump_json(json, 2) + '\n';
}

}  // namespace sgang::engine
