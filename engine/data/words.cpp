#include "engine/data/words.h"

#include <unicode/utf8.h>

#include <algorithm>
#include <bitset>
#include <unordered_map>

#include "engine/data/normalizer.h"
#include "engine/data/reader.h"

namespace sgang::engine {

// Tokens that stand for themselves, as a trie of the text that spells each.
class SpelledTokens {
 public:
  struct Match {
    size_t size = 0;  // 0 for none
    std::string_view token;
  };

  void add(std::string_view spelling, std::string_view token) {
    if (spelling.empty()) return;
    first_bytes_.set(static_cast<uint8_t>(spelling[0]));
    longest_ = std::max(longest_, spelling.size());
    size_t node = 0;
    for (const char c : spelling) {
      node = edges_.try_emplace(edge(node, c), edges_.size() + 1).first->second;
    }
    tokens_.try_emplace(node, token);
  }

  // The longest that `text` starts with.
  Match match(std::string_view text) const {
    Match found;
    if (!first_bytes_[static_cast<uint8_t>(text[0])]) return found;
    for (size_t node = 0, i = 0; i < text.size(); ++i) {
      const auto next = edges_.find(edge(node, text[i]));
      if (next == edges_.end()) break;
      node = next->second;
      if (const auto end = tokens_.find(node); end != tokens_.end()) found = {i + 1, end->second};
    }
    return found;
  }

  // Hands on the tokens in `text` and the text between them, and takes those off it. Unless it is
  // the `last`, an end stays that may be the start of a token.
  void split(std::string& text, bool last, const auto& between, const auto& take) const {
    const std::string_view all = text;
    const size_t end = all.size() - (last ? 0 : std::min(all.size(), longest_));
    size_t start = 0;
    size_t at = 0;
    while (at < end) {
      const Match found = match(all.substr(at));
      if (found.size == 0) {
        at = std::min(at + character_size(all[at]), all.size());
        continue;
      }
      between(all.substr(start, at - start));
      take(found.token);
      start = at += found.size;
    }
    between(all.substr(start, at - start));
    text.erase(0, at);
  }

 private:
  static size_t edge(size_t node, char c) { return node << 8 | static_cast<uint8_t>(c); }

  std::bitset<256> first_bytes_;
  size_t longest_ = 0;
  std::unordered_map<size_t, size_t> edges_;
  std::unordered_map<size_t, std::string_view> tokens_;
};

namespace {

// Cuts clean text at spaces, and around punctuation.
class WordSplitter {
 public:
  explicit WordSplitter(const TakeWord& take) : take_(take) {}

  void add(std::string_view text) {
    const auto* const bytes = reinterpret_cast<const uint8_t*>(text.data());
    for (size_t at = 0; at < text.size();) {
      const size_t start = at;
      UChar32 c = 0;
      U8_NEXT_UNSAFE(bytes, at, c);
      if (c == ' ') {
        end_word();
      } else if (is_punctuation(c)) {
        end_word();
        take_(text.substr(start, at - start), false);
      } else if (++length_ <= most_characters) {
        for (size_t i = start; i < at; ++i) word_ += text[i];
      }
    }
  }

  void add_token(std::string_view token) {
    end_word();
    take_(token, true);
  }

  void end_word() {
    if (length_ == 0) return;
    const bool too_long = length_ > most_characters;
    take_(too_long ? unknown_token : word_, too_long);
    word_.clear();
    length_ = 0;
  }

 private:
  const TakeWord& take_;
  std::string word_;
  size_t length_ = 0;  // in characters, with those past the most
};

}  // namespace

WordReader::WordReader(const BertConfig& bert)
    : bert_(bert),
      as_written_(std::make_unique<SpelledTokens>()),
      once_clean_(std::make_unique<SpelledTokens>()) {
  const std::vector<AddedToken>& added = bert.tokenizer.added;
  for (const std::string_view token : special_tokens) {
    if (std::ranges::count(added, token, &AddedToken::text) == 0) as_written_->add(token, token);
  }
  Normalizer normalizer(bert);
  for (const AddedToken& token : added) {
    if (!token.normalized) {
      as_written_->add(token.text, token.text);
      continue;
    }
    std::string clean;
    normalizer.add(token.text, clean);
    normalizer.finish(clean);
    once_clean_->add(clean, token.text);
  }
}

WordReader::~WordReader() = default;

uint64_t WordReader::read(const fs::path& path, const TakeWord& take, uint64_t limit) const {
  TextReader reader(path);
  Normalizer normalizer(bert_);
  WordSplitter splitter(take);
  std::string text;
  std::string clean;
  const auto split_clean = [&](bool last) {
    if (last) normalizer.finish(clean);
    once_clean_->split(
        clean, last, [&](std::string_view words) { splitter.add(words); },
        [&](std::string_view token) { splitter.add_token(token); });
  };
  uint64_t done = 0;
  for (bool more = true; more;) {
    const size_t held = text.size();
    more = reader.append_to(text);
    done += text.size() - held;
    more = more && done < limit;
    as_written_->split(
        text, !more, [&](std::string_view part) { normalizer.add(part, clean); },
        [&](std::string_view token) {
          split_clean(true);
          splitter.add_token(token);
        });
    split_clean(!more);
  }
  splitter.end_word();
  return done;
}

size_t character_size(char lead) { return 1 + U8_COUNT_TRAIL_BYTES_UNSAFE(lead); }

}  // namespace sgang::engine
