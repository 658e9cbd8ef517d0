#include "engine/data/words.h"

#include <unicode/uchar.h>
#include <unicode/unorm2.h>
#include <unicode/utf16.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <vector>

#include "base/error.h"
#include "engine/data/reader.h"

namespace sgang::engine {
namespace {

constexpr size_t longest_word = 100;

// Hugging Face's tokenizers 0.23 has its categories from one old version of Unicode, and its
// decompositions from another. To it, a later character is like a letter.
constexpr int category_version = 8;
constexpr int decomposition_version = 9;

bool is_later(UChar32 c, int version) {
  UVersionInfo age{};
  u_charAge(c, age);
  return age[0] > version;
}

// As a mask.
uint32_t category_of(UChar32 c) {
  switch (c) {  // those that Unicode has moved since
    case 0x166D:
    case 0x111C9:
      return U_GC_PO_MASK;
    case 0x1734:
    case 0x1171E:
      return U_GC_MN_MASK;
    case 0x1885:
    case 0x1886:
    case 0xA9BD:
      return U_GC_LO_MASK;
    default:
      const uint32_t mask = U_GET_GC_MASK(c);
      const bool matters = (mask & (U_GC_P_MASK | U_GC_MN_MASK | U_GC_CF_MASK)) != 0;
      return matters && is_later(c, category_version) ? U_GC_LO_MASK : mask;
  }
}

// The sixth block starts at 2B820 in Unicode, but here in Hugging Face's tokenizer.
bool is_ideograph(UChar32 c) {
  constexpr std::array<std::pair<UChar32, UChar32>, 7> blocks{{{0x3400, 0x4DBF},
                                                               {0x4E00, 0x9FFF},
                                                               {0xF900, 0xFAFF},
                                                               {0x20000, 0x2A6DF},
                                                               {0x2A700, 0x2B81F},
                                                               {0x2B920, 0x2CEAF},
                                                               {0x2F800, 0x2FA1F}}};
  return std::ranges::any_of(blocks,
                             [c](auto block) { return c >= block.first && c <= block.second; });
}

// For BERT that is every visible character but letters and digits.
bool is_ascii_punctuation(UChar32 c) {
  return c > ' ' && c < 0x7F && (c < '0' || c > '9') && ((c | 0x20) < 'a' || (c | 0x20) > 'z');
}

class WordSplitter {
 public:
  WordSplitter(bool lowercase, const std::function<void(std::string_view)>& take)
      : lowercase_(lowercase), take_(take) {
    UErrorCode status = U_ZERO_ERROR;
    nfd_ = unorm2_getNFDInstance(&status);
    if (status > U_ZERO_ERROR) throw Error("cannot start ICU: {}", u_errorName(status));
  }

  void add_ascii(char c) {
    if (c == ' ' || c == '\n' || c == '\t' || c == '\r') {
      end_word();
    } else if (is_ascii_punctuation(c)) {
      end_word();
      take_({&c, 1});
    } else if (c > ' ' && c < 0x7F) {
      if (!marks_.empty()) end_marks();
      if (++length_ <= longest_word) {
        word_ += lowercase_ && c >= 'A' && c <= 'Z' ? static_cast<char>(c | 0x20) : c;
      }
    }
  }

  void add_other(UChar32 c) {
    const uint32_t category = category_of(c);
    if (c == 0xFFFD || (category & (U_GC_CC_MASK | U_GC_CF_MASK | U_GC_CO_MASK)) != 0) return;
    const bool space = (category & U_GC_Z_MASK) != 0;
    const bool alone = is_ideograph(c);
    if (space || alone) end_word();
    if (space) return;
    std::array<UChar, 32> parts{};
    UErrorCode status = U_ZERO_ERROR;
    const int32_t count =
        lowercase_ ? unorm2_getDecomposition(nfd_, c, parts.data(), parts.size(), &status) : 0;
    if (count <= 0 || is_later(c, decomposition_version)) {
      add_part(c);
    } else {
      for (int32_t i = 0; i < count;) {
        U16_NEXT_UNSAFE(parts.data(), i, c);
        add_part(c);
      }
    }
    if (alone) end_word();
  }

  void end_word() {
    if (!marks_.empty()) end_marks();
    if (length_ == 0) return;
    take_(length_ > longest_word ? unknown_token : word_);
    word_.clear();
    length_ = 0;
  }

 private:
  void add_part(UChar32 c) {
    const uint32_t category = category_of(c);
    if (lowercase_) {
      const bool combines = u_getCombiningClass(c) != 0 && !is_later(c, decomposition_version);
      if (!combines) end_marks();
      if (category == U_GC_MN_MASK) return;
      if (combines) {
        // Decomposition puts a run of marks in order, which shows in the few that are not accents.
        const auto place =
            std::ranges::upper_bound(marks_, u_getCombiningClass(c), {}, u_getCombiningClass);
        if (marks_.size() <= longest_word) marks_.insert(place, c);
        return;
      }
      c = u_tolower(c);
    }
    const bool alone = (category & U_GC_P_MASK) != 0 || is_ascii_punctuation(c);
    if (alone) end_word();
    append(c);
    if (alone) end_word();
  }

  void end_marks() {
    for (const UChar32 mark : marks_) append(mark);
    marks_.clear();
  }

  void append(UChar32 c) {
    if (++length_ > longest_word) return;
    std::array<char, 4> bytes{};
    size_t size = 0;
    U8_APPEND_UNSAFE(bytes, size, c);
    word_.append(bytes.data(), size);
  }

  bool lowercase_;
  const std::function<void(std::string_view)>& take_;
  const UNormalizer2* nfd_ = nullptr;
  std::string word_;
  size_t length_ = 0;  // in characters, with those past the longest word
  std::vector<UChar32> marks_;
};

std::string_view special_token_at(std::string_view text) {
  for (const std::string_view token : special_tokens) {
    if (text.starts_with(token)) return token;
  }
  return {};
}

}  // namespace

uint64_t for_each_word(const fs::path& path, bool lowercase,
                       const std::function<void(std::string_view)>& take, uint64_t limit) {
  TextReader reader(path);
  WordSplitter splitter(lowercase, take);
  std::string text;
  uint64_t done = 0;
  uint64_t line = 1;
  for (bool more = true; more && done < limit;) {
    more = reader.append_to(text);
    // The last few bytes may be the start of a character or of a special token.
    const size_t end = text.size() - (more ? std::min<size_t>(text.size(), 8) : 0);
    const auto* const bytes = reinterpret_cast<const uint8_t*>(text.data());
    size_t at = 0;
    while (at < end) {
      if (bytes[at] >= 0x80) {
        UChar32 c = 0;
        U8_NEXT(bytes, at, text.size(), c);  // NOLINT(bugprone-inc-dec-in-conditions)
        if (c < 0) {
          throw InputError(
              "{}:{}: this is not UTF-8; convert the file, as with iconv -f "
              "WINDOWS-1252 -t UTF-8",
              path.native(), line);
        }
        splitter.add_other(c);
      } else if (const auto token = text[at] == '['
                                        ? special_token_at({&text[at], text.size() - at})
                                        : std::string_view();
                 !token.empty()) {
        splitter.end_word();
        take(token);
        at += token.size();
      } else {
        if (text[at] == '\n') ++line;
        splitter.add_ascii(text[at++]);
      }
    }
    text.erase(0, at);
    done += at;
  }
  splitter.end_word();
  return done;
}

}  // namespace sgang::engine
