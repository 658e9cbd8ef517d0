#include "engine/data/normalizer.h"

#include <unicode/uchar.h>
#include <unicode/utf16.h>
#include <unicode/utf8.h>

#include <algorithm>
#include <array>

#include "base/error.h"

namespace sgang::engine {
namespace {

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

void append_character(UChar32 c, std::string& text) {
  std::array<char, 4> bytes{};
  size_t size = 0;
  U8_APPEND_UNSAFE(bytes, size, c);
  text.append(bytes.data(), size);
}

}  // namespace

bool is_punctuation(UChar32 c) {
  if (c >= 0x80) return (category_of(c) & U_GC_P_MASK) != 0;
  return c > ' ' && c < 0x7F && (c < '0' || c > '9') && ((c | 0x20) < 'a' || (c | 0x20) > 'z');
}

Normalizer::Normalizer(const BertConfig& bert)
    : lowercase_(bert.lowercase),
      strip_accents_(bert.tokenizer.strip_accents.value_or(bert.lowercase)),
      split_ideographs_(bert.tokenizer.split_ideographs) {
  UErrorCode status = U_ZERO_ERROR;
  nfd_ = unorm2_getNFDInstance(&status);
  if (status > U_ZERO_ERROR) throw Error("cannot start ICU: {}", u_errorName(status));
}

void Normalizer::add(std::string_view text, std::string& clean) {
  const auto* const bytes = reinterpret_cast<const uint8_t*>(text.data());
  for (size_t at = 0; at < text.size();) {
    if (bytes[at] >= 0x80) {
      UChar32 c = 0;
      U8_NEXT_OR_FFFD(bytes, at, text.size(), c);  // NOLINT(bugprone-inc-dec-in-conditions)
      add_other(c, clean);
      continue;
    }
    const char c = text[at++];
    const bool blank = c == '\n' || c == '\t' || c == '\r';
    if (!blank && (c < ' ' || c == 0x7F)) continue;
    if (!marks_.empty()) finish(clean);
    clean += blank ? ' ' : lowercase_ && c >= 'A' && c <= 'Z' ? static_cast<char>(c | 0x20) : c;
  }
}

void Normalizer::finish(std::string& clean) {
  for (const UChar32 mark : marks_) append_character(mark, clean);
  marks_.clear();
}

void Normalizer::add_other(UChar32 c, std::string& clean) {
  const uint32_t category = category_of(c);
  if (c == 0xFFFD || (category & (U_GC_CC_MASK | U_GC_CF_MASK | U_GC_CO_MASK)) != 0) return;
  if ((category & U_GC_Z_MASK) != 0) return add_part(' ', clean);
  const bool alone = split_ideographs_ && is_ideograph(c);
  if (alone) add_part(' ', clean);
  std::array<UChar, 32> parts{};
  UErrorCode status = U_ZERO_ERROR;
  const int32_t count =
      strip_accents_ ? unorm2_getDecomposition(nfd_, c, parts.data(), parts.size(), &status) : 0;
  if (count <= 0 || is_later(c, decomposition_version)) {
    add_part(c, clean);
  } else {
    for (int32_t i = 0; i < count;) {
      U16_NEXT_UNSAFE(parts.data(), i, c);
      add_part(c, clean);
    }
  }
  if (alone) add_part(' ', clean);
}

void Normalizer::add_part(UChar32 c, std::string& clean) {
  if (strip_accents_) {
    const bool combines = u_getCombiningClass(c) != 0 && !is_later(c, decomposition_version);
    if (!combines) finish(clean);
    if (category_of(c) == U_GC_MN_MASK) return;
    if (combines) {
      // Decomposition puts a run of marks in order, which shows in the few that are not accents.
      const auto place =
          std::ranges::upper_bound(marks_, u_getCombiningClass(c), {}, u_getCombiningClass);
      if (marks_.size() <= most_characters) marks_.insert(place, c);
      return;
    }
  }
  append_character(lowercase_ ? u_tolower(c) : c, clean);
  // The one letter whose lower case is two characters: a dotted I keeps its dot.
  if (lowercase_ && c == 0x130) append_character(0x307, clean);
}

}  // namespace sgang::engine
