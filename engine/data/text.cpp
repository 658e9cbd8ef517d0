#include <algorithm>
#include <cstring>

#include "base/error.h"
#include "engine/data/cache.h"
#include "engine/data/formats.h"
#include "engine/data/wordpiece.h"
#include "engine/data/words.h"

namespace sgang::engine {
namespace {

// All but the vocabulary that decides what tokens a text has.
std::string cutting_rules(const BertConfig& bert) {
  const TokenizerConfig& tokenizer = bert.tokenizer;
  std::string rules =
      fmt::format("{} {} {} {}", bert.lowercase, tokenizer.strip_accents.value_or(bert.lowercase),
                  tokenizer.split_ideographs, tokenizer.pieces);
  for (const AddedToken& token : tokenizer.added) {
    rules += fmt::format("\n{} {}", token.normalized, token.text);
  }
  return rules;
}

// The files' tokens end to end, each in 16 bits where the vocabulary allows.
class TextDataset final : public Dataset {
 public:
  TextDataset(const Source& source, const BertConfig& bert,
              const std::vector<std::string>& vocabulary, const fs::path& cache)
      : sequence_(bert.sequence), width_(vocabulary.size() <= 1 << 16 ? 2 : 4) {
    const auto id_of = [&](std::string_view token) {
      return static_cast<int32_t>(vocabulary.rend() - 1 -
                                  std::find(vocabulary.rbegin(), vocabulary.rend(), token));
    };
    first_ = id_of(first_token);
    last_ = id_of(last_token);
    Checksum checksum;
    for (const std::string& token : vocabulary) checksum.add_text(token);
    const CacheKey key{
        "tokens", source.files, {std::to_string(checksum.value()), cutting_rules(bert)}};
    tokens_ = cached(cache, key, [&](EntryWriter& writer) {
      write_tokens(source, WordReader(bert), WordPiece(vocabulary, bert.tokenizer.pieces), writer);
      return Notes{};
    });
    if (tokens_.size == 0) throw InputError("{} holds no text", source.files[0].native());
    checksum.add_text(fmt::format("{} {}", tokens_.checksum, sequence_));
    checksum_ = checksum.value();
  }

  size_t size() const override { return (tokens_.size + stride() - 1) / stride(); }
  SampleShape shape() const override { return {.tokens = sequence_}; }
  std::string fingerprint() const override {
    return fmt::format("{} tokens with checksum {:016x}", tokens_.size / width_, checksum_);
  }

  void read(std::span<const uint64_t> ids, float* /*inputs*/, int32_t* labels) const override {
    std::vector<uint8_t> scratch;
    for (const uint64_t id : ids) {
      int32_t* const end = labels + sequence_;
      const Storage::Range range = range_of(id);
      const uint8_t* const bytes = tokens_.bytes->read(range, scratch);
      *labels++ = first_;
      for (size_t at = 0; at < range.size; at += width_) {
        uint32_t token = 0;
        for (size_t i = 0; i < width_; ++i) token |= uint32_t{bytes[at + i]} << 8 * i;
        *labels++ = static_cast<int32_t>(token);
      }
      *labels++ = last_;
      std::fill(labels, end, no_token);
      labels = end;
    }
  }

  void read_ahead(std::span<const uint64_t> ids) const override {
    std::vector<Storage::Range> ranges;
    for (const uint64_t id : ids) ranges.push_back(range_of(id));
    tokens_.bytes->read_ahead(std::move(ranges));
  }

 private:
  void write_tokens(const Source& source, const WordReader& reader, const WordPiece& pieces,
                    EntryWriter& writer) const {
    std::vector<int32_t> ids;
    for (const fs::path& path : source.files) {
      reader.read(path, [&](std::string_view word, bool is_token) {
        if (is_token) {
          ids.assign(1, pieces.id_of(word));
        } else {
          pieces.cut(word, ids);
        }
        for (const int32_t id : ids) {
          std::array<uint8_t, 4> bytes{};
          for (size_t i = 0; i < bytes.size(); ++i) bytes[i] = static_cast<uint8_t>(id >> 8 * i);
          writer.write(bytes.data(), width_);
        }
      });
    }
  }

  size_t stride() const { return (sequence_ - 2) * width_; }
  Storage::Range range_of(uint64_t id) const {
    return {id * stride(), std::min<uint64_t>(stride(), tokens_.size - id * stride())};
  }

  size_t sequence_;
  size_t width_;
  int32_t first_ = 0;
  int32_t last_ = 0;
  CacheEntry tokens_;
  uint64_t checksum_ = 0;
};

void check_text_settings(const BertConfig& bert) {
  if (bert.sequence < 3) {
    throw InputError("train.bert.sequence is {}, which leaves no room between [CLS] and [SEP]",
                     bert.sequence);
  }
  if (bert.vocabulary.empty() && bert.vocabulary_size <= special_tokens.size()) {
    throw InputError("train.bert.vocabulary_size is {}, and the special tokens alone take {}",
                     bert.vocabulary_size, special_tokens.size());
  }
}

void inspect_files(const Source& source, const WordReader& reader) {
  uint64_t done = 0;
  size_t opened = 0;
  bool found = false;
  for (const fs::path& path : source.files) {
    done += reader.read(path, [&](std::string_view, bool) { found = true; }, block_bytes);
    if (done >= block_bytes || ++opened == 1000) return;
  }
  if (!found) throw InputError("{} holds no text", source.files[0].native());
}

}  // namespace

void inspect_text(const Sources& sources, const BertConfig& bert) {
  check_text_settings(bert);
  if (!bert.vocabulary.empty() && bert.tokenizer.tokens.empty()) read_vocabulary(bert.vocabulary);
  const WordReader reader(bert);
  inspect_files(sources.train, reader);
  if (sources.test) inspect_files(*sources.test, reader);
}

Data load_text(const Sources& sources, const BertConfig& bert, const fs::path& cache) {
  check_text_settings(bert);
  Data data;
  if (!bert.tokenizer.tokens.empty()) {
    data.vocabulary = bert.tokenizer.tokens;
  } else if (bert.vocabulary.empty()) {
    const std::vector<fs::path>& files = sources.train.files;
    const CacheKey key{
        "vocabulary", files, {fmt::format("{} {}", bert.vocabulary_size, bert.lowercase)}};
    data.vocabulary =
        cached(cache, key, [&](EntryWriter&) { return build_vocabulary(files, bert); }).notes;
  } else {
    data.vocabulary = read_vocabulary(bert.vocabulary);
  }
  data.train = std::make_unique<TextDataset>(sources.train, bert, data.vocabulary, cache);
  if (sources.test) {
    data.test = std::make_unique<TextDataset>(*sources.test, bert, data.vocabulary, cache);
  }
  return data;
}

}  // namespace sgang::engine
