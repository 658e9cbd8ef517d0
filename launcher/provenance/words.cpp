#include "launcher/provenance/words.h"

#include <algorithm>
#include <cctype>

#include "base/text.h"

namespace sgang::provenance {
namespace {

bool in_word(unsigned char c) {
  return std::isalnum(c) != 0 || c >= 0x80 || c == '_' || c == '.' || c == '/' || c == '-' ||
         c == '+';
}

}  // namespace

std::vector<std::string> words_of(std::string_view text) {
  std::vector<std::string> words;
  for (const auto* at = text.begin(); (at = std::find_if(at, text.end(), in_word)) != text.end();) {
    const auto* const end = std::find_if_not(at, text.end(), in_word);
    words.emplace_back(at, end);
    at = end;
  }
  return words;
}

std::vector<std::string> strings_in(std::string text) {
  std::ranges::replace(text, '\'', '"');
  std::vector<std::string> strings = split(text, '"');
  std::erase_if(strings, [](const std::string& one) {
    return one.empty() || !std::ranges::all_of(one, in_word);
  });
  return strings;
}

std::vector<std::string> letters_in(std::string_view name) {
  std::string words = lower(name);
  std::ranges::replace_if(words, [](char c) { return c < 'a' || c > 'z'; }, ' ');
  return split(words, ' ');
}

}  // namespace sgang::provenance
