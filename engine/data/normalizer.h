#pragma once

#include <unicode/unorm2.h>

#include <string>
#include <string_view>
#include <vector>

#include "engine/config/config.h"

namespace sgang::engine {

// Of a word. A longer one is unknown.
inline constexpr size_t most_characters = 100;

// For BERT, every visible ASCII character but letters and digits counts too.
bool is_punctuation(UChar32 c);

// Cleans text up as Hugging Face's BertNormalizer does: every blank becomes a space, controls go,
// and the settings decide on case, accents and spaces around ideographs.
class Normalizer {
 public:
  explicit Normalizer(const BertConfig& bert);

  // `text` is whole characters. Combining marks at its end are held back until finish().
  void add(std::string_view text, std::string& clean);
  void finish(std::string& clean);

 private:
  void add_other(UChar32 c, std::string& clean);
  void add_part(UChar32 c, std::string& clean);

  bool lowercase_;
  bool strip_accents_;
  bool split_ideographs_;
  const UNormalizer2* nfd_ = nullptr;
  std::vector<UChar32> marks_;
};

}  // namespace sgang::engine
