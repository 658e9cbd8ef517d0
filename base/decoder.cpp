#include "base/decoder.h"

#include <utf8.h>

#include <algorithm>

#include "base/error.h"

namespace sgang {
namespace {

// The length of the valid UTF-8 at the start. Most data is ASCII, which one vector loop shows.
size_t valid_size(std::string_view bytes) {
  uint8_t bits = 0;
  for (const char byte : bytes) bits |= static_cast<uint8_t>(byte);
  return bits < 0x80 ? bytes.size()
                     : utf8::find_invalid(bytes.begin(), bytes.end()) - bytes.begin();
}

}  // namespace

void Decoder::open(std::string& bytes) {
  opened_ = true;
  if (bytes.starts_with("\xEF\xBB\xBF")) {
    bytes.erase(0, 3);
  } else if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    void* const converter = ::iconv_open("UTF-8", "UTF-16");
    if (reinterpret_cast<intptr_t>(converter) == -1) {
      throw InputError("{} is UTF-16, which this system cannot read; save it as UTF-8", name_);
    }
    utf16_.reset(converter);
  }
}

void Decoder::count(std::string_view text) {
  line_ += std::ranges::count(text, '\n');
  const size_t last = text.rfind('\n');
  column_ = last == std::string_view::npos ? column_ + text.size() : text.size() - last;
}

void Decoder::decode(std::string& bytes, bool last, std::string& text) {
  if (!opened_) open(bytes);
  const size_t start = text.size();
  if (utf16_) {
    size_t left = bytes.size();
    size_t room = 2 * left;
    text.resize(start + room);
    char* from = bytes.data();
    char* to = &text[start];
    ::iconv(utf16_.get(), &from, &left, &to, &room);
    text.resize(text.size() - room);
    bytes.erase(0, bytes.size() - left);
  } else {
    const size_t valid = valid_size(bytes);
    text.append(bytes, 0, valid);
    bytes.erase(0, valid);
  }
  // Up to three bytes may be the start of a character that the next piece completes.
  const bool invalid = bytes.size() > (last ? 0 : 3);

  const std::string_view added = std::string_view(text).substr(start);
  const size_t nul = added.find('\0');
  count(added.substr(0, nul));
  if (nul != std::string_view::npos) {
    throw InputError("{}:{}:{}: text cannot hold a NUL; save or export the file as UTF-8 text",
                     name_, line_, column_);
  }
  if (invalid) {
    throw InputError("{}:{}:{}: this is not {}; save or export the file as UTF-8 text", name_,
                     line_, column_, utf16_ ? "UTF-16" : "UTF-8");
  }
}

std::string decode_text(std::string bytes, std::string name) {
  std::string text;
  Decoder(std::move(name)).decode(bytes, true, text);
  return text;
}

}  // namespace sgang
