#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <string_view>

#include "base/file.h"

namespace sgang::engine {

inline constexpr std::string_view unknown_token = "[UNK]";
inline constexpr std::string_view first_token = "[CLS]";
inline constexpr std::string_view last_token = "[SEP]";
inline constexpr std::array<std::string_view, 5> special_tokens{"[PAD]", unknown_token, first_token,
                                                                last_token, "[MASK]"};

// Cleans a text file up and cuts it into words, as BERT does before it looks for their pieces. A
// special token is a word, and a word of over 100 characters comes as [UNK]. It stops some way past
// `limit` bytes, and returns how many it read.
uint64_t for_each_word(const fs::path& path, bool lowercase,
                       const std::function<void(std::string_view)>& take,
                       uint64_t limit = UINT64_MAX);

// The length of the UTF-8 character that starts with `lead`.
constexpr size_t character_size(char lead) {
  const auto byte = static_cast<uint8_t>(lead);
  return byte < 0x80 ? 1 : byte < 0xE0 ? 2 : byte < 0xF0 ? 3 : 4;
}

}  // namespace sgang::engine
