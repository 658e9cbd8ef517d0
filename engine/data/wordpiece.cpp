#include "engine/data/wordpiece.h"

#include <unicode/utf8.h>

#include <algorithm>
#include <utility>

#include "base/error.h"
#include "base/text.h"
#include "engine/data/reader.h"
#include "engine/data/words.h"

namespace sgang::engine {

std::vector<std::string> read_vocabulary(const fs::path& path) {
  TextReader reader(path);
  std::string text;
  while (reader.append_to(text)) {
    if (text.size() > size_t{16} << 20) {
      throw InputError("{} is larger than the limit of 16 MiB for a vocabulary", path.native());
    }
  }
  constexpr std::string_view blanks = " \t\r\n";
  text.resize(text.find_last_not_of(blanks) + 1);
  std::vector<std::string> tokens = split(text, text.find('\n') == std::string::npos ? '\r' : '\n');
  for (std::string& token : tokens) token.resize(token.find_last_not_of(blanks) + 1);
  for (const std::string_view token : special_tokens) {
    if (std::ranges::find(tokens, token) == tokens.end()) {
      throw InputError("{} has no line {}; a vocabulary is BERT's vocab.txt, one token a line",
                       path.native(), token);
    }
  }
  return tokens;
}

WordPiece::WordPiece(const std::vector<std::string>& vocabulary, size_t pieces) {
  starts_.reserve(2 * vocabulary.size());
  for (int32_t id = 0; const std::string_view token : vocabulary) {
    if (std::cmp_greater_equal(id, pieces)) {
      added_[token] = id++;
      continue;
    }
    starts_[token] = id;
    if (token.starts_with(continuation)) continuations_[token.substr(continuation.size())] = id;
    longest_ = std::max(longest_, token.size());
    ++id;
  }
}

int32_t WordPiece::id_of(std::string_view token) const {
  const auto piece = starts_.find(token);
  return piece != starts_.end() ? piece->second : added_.at(token);
}

void WordPiece::cut(std::string_view word, std::vector<int32_t>& ids) const {
  ids.clear();
  while (!word.empty()) {
    const auto& pieces = ids.empty() ? starts_ : continuations_;
    size_t size = std::min(word.size(), longest_);
    for (; size > 0; --size) {
      const bool inside_character = size < word.size() && U8_IS_TRAIL(word[size]);
      if (inside_character) continue;
      if (const auto found = pieces.find(word.substr(0, size)); found != pieces.end()) {
        ids.push_back(found->second);
        break;
      }
    }
    if (size == 0) {
      ids.assign(1, id_of(unknown_token));
      return;
    }
    word.remove_prefix(size);
  }
}

}  // namespace sgang::engine
