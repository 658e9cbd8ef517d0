#include "base/decoder.h"

#include <algorithm>

#include "base/error.h"

namespace sgang {

void Decoder::open(std::string& bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) {
    bytes.erase(0, 3);
  } else if (bytes.starts_with("\xFF\xFE") || bytes.starts_with("\xFE\xFF")) {
    encoding_ = "UTF-16";
  }
  void* const converter = ::iconv_open("UTF-8", encoding_);
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    throw InputError("{} is {}, which this system cannot read; save it as UTF-8", name_, encoding_);
  }
  converter_.reset(converter);
}

void Decoder::count(std::string_view text) {
  line_ += std::ranges::count(text, '\n');
  const size_t last = text.rfind('\n');
  column_ = last == std::string_view::npos ? column_ + text.size() : text.size() - last;
}

void Decoder::decode(std::string& bytes, bool last, std::string& text) {
  if (!converter_) open(bytes);
  const size_t start = text.size();
  size_t left = bytes.size();
  size_t room = 2 * left;
  text.resize(start + room);
  char* from = bytes.data();
  char* to = &text[start];
  // EINVAL means that the bytes end inside a character.
  const bool invalid =
      ::iconv(converter_.get(), &from, &left, &to, &room) == static_cast<size_t>(-1) &&
      (errno != EINVAL || last);
  text.resize(text.size() - room);
  bytes.erase(0, bytes.size() - left);

  const std::string_view added = std::string_view(text).substr(start);
  const size_t nul = added.find('\0');
  count(added.substr(0, nul));
  if (nul != std::string_view::npos) {
    throw InputError("{}:{}:{}: text cannot hold a NUL; save or export the file as UTF-8 text",
                     name_, line_, column_);
  }
  if (invalid) {
    throw InputError("{}:{}:{}: this is not {}; save or export the file as UTF-8 text", name_,
                     line_, column_, encoding_);
  }
}

std::string decode_text(std::string bytes, std::string name) {
  std::string text;
  Decoder(std::move(name)).decode(bytes, true, text);
  return text;
}

}  // namespace sgang
