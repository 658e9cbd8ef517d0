#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "base/file.h"
#include "engine/config/config.h"

namespace sgang::engine {

inline constexpr std::string_view unknown_token = "[UNK]";
inline constexpr std::string_view first_token = "[CLS]";
inline constexpr std::string_view last_token = "[SEP]";
inline constexpr std::array<std::string_view, 5> special_tokens{"[PAD]", unknown_token, first_token,
                                                                last_token, "[MASK]"};

// `is_token` is true for a special or an added token, which is not to be cut into pieces.
using TakeWord = std::function<void(std::string_view word, bool is_token)>;

class SpelledTokens;

// Cleans text up and cuts it into words, as BERT does before it looks for their pieces. A word of
// over 100 characters comes as [UNK].
class WordReader {
 public:
  // `bert` must outlive it.
  explicit WordReader(const BertConfig& bert);
  ~WordReader();

  // It stops some way past `limit` bytes, and returns how many it read.
  uint64_t read(const fs::path& path, const TakeWord& take, uint64_t limit = UINT64_MAX) const;

 private:
  const BertConfig& bert_;
  std::unique_ptr<SpelledTokens> as_written_;
  std::unique_ptr<SpelledTokens> once_clean_;
};

// The length of the UTF-8 character that starts with `lead`.
size_t character_size(char lead);

}  // namespace sgang::engine
