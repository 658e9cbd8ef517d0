#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "base/file.h"
#include "engine/config/config.h"

namespace sgang::engine {

// Starts a token that continues a word.
inline constexpr std::string_view continuation = "##";

// A vocab.txt: one token a line. Throws InputError unless the special tokens are among them.
std::vector<std::string> read_vocabulary(const fs::path& path);

// At most `bert.vocabulary_size` tokens: the special ones, the text's characters, and then its
// commonest pieces.
std::vector<std::string> build_vocabulary(const std::vector<fs::path>& files,
                                          const BertConfig& bert);

class WordPiece {
 public:
  // `vocabulary` must outlive it. Words are cut only into the first `pieces` of its tokens.
  WordPiece(const std::vector<std::string>& vocabulary, size_t pieces);

  int32_t id_of(std::string_view token) const;
  // The longest piece that fits, again and again, or else [UNK] for the whole word.
  void cut(std::string_view word, std::vector<int32_t>& ids) const;

 private:
  std::unordered_map<std::string_view, int32_t> starts_;
  std::unordered_map<std::string_view, int32_t> continuations_;
  std::unordered_map<std::string_view, int32_t> added_;
  size_t longest_ = 0;
};

}  // namespace sgang::engine
