#pragma once

#include <iconv.h>

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace sgang {

// Turns a file's bytes into UTF-8. They are UTF-8 unless a byte order mark declares UTF-16, and the
// mark is left out.
class Decoder {
 public:
  // `name` is the file's, for messages.
  explicit Decoder(std::string name) : name_(std::move(name)) {}

  // Appends the whole characters at the start of `bytes` to `text`, and takes them off `bytes`.
  // Throws InputError, as "name:line:column: cause", for what is not text.
  void decode(std::string& bytes, bool last, std::string& text);

 private:
  void open(std::string& bytes);
  void count(std::string_view text);

  std::string name_;
  bool opened_ = false;
  std::unique_ptr<void, decltype(&::iconv_close)> utf16_{nullptr, ::iconv_close};
  uint64_t line_ = 1;
  uint64_t column_ = 1;
};

// The same for a whole file.
std::string decode_text(std::string bytes, std::string name);

}  // namespace sgang
