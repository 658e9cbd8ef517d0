#include "engine/data/reader.h"

#include "base/error.h"
#include "engine/data/storage.h"

namespace sgang::engine {

FileReader::FileReader(const fs::path& path) : path_(path) {
  Fd file = open_input(path);
  // zlib reads a file that is not gzipped as it is.
  file_.reset(::gzdopen(file.get(), "rb"));
  if (!file_) throw std::bad_alloc();
  file.release();
  ::gzbuffer(file_.get(), 1 << 17);
}

size_t FileReader::read(void* into, size_t size) {
  const size_t got = ::gzfread(into, 1, size, file_.get());
  int status = Z_OK;
  ::gzerror(file_.get(), &status);
  if (status == Z_ERRNO) throw Error("cannot read {}: {}", path_.native(), errno_text());
  if (status != Z_OK) {
    throw InputError("{}: {}; fetch or copy the file again", path_.native(),
                     status == Z_BUF_ERROR ? "truncated: the gzip stream ends early"
                                           : "damaged: the gzip stream does not decode");
  }
  return got;
}

TextReader::TextReader(const fs::path& path) : file_(path) {
  using namespace std::string_view_literals;
  refill();
  for (const std::string_view magic : {"PK\3\4"sv, "\xD0\xCF\x11\xE0"sv, "PAR1\x15"sv, "%PDF-"sv,
                                       "\xFF\xFE\0\0"sv, "\0\0"sv, "\x93NUMPY"sv}) {
    if (raw_.starts_with(magic)) {
      throw InputError("{} is not plain text; save or export it as UTF-8", path.native());
    }
  }
  if (raw_.starts_with("\xEF\xBB\xBF")) raw_.erase(0, 3);
  if (raw_.size() < 2) return;
  // Without a byte order mark, UTF-16 shows in the zero byte of its first character.
  const bool marked = raw_.starts_with("\xFF\xFE") || raw_.starts_with("\xFE\xFF");
  if (!marked && raw_[0] != '\0' && raw_[1] != '\0') return;
  const bool big = marked ? raw_[0] == '\xFE' : raw_[0] == '\0';
  void* const converter = ::iconv_open("UTF-8", big ? "UTF-16BE" : "UTF-16LE");
  if (reinterpret_cast<intptr_t>(converter) == -1) {
    throw InputError("{} is UTF-16, which this system cannot read; save it as UTF-8",
                     path.native());
  }
  utf16_.reset(converter);
  if (marked) raw_.erase(0, 2);
}

bool TextReader::refill() {
  constexpr size_t piece = 64 << 10;
  const size_t held = raw_.size();
  raw_.resize(held + piece);
  raw_.resize(held + file_.read(&raw_[held], piece));
  return raw_.size() > held;
}

bool TextReader::append_to(std::string& text) {
  const bool more = refill();
  if (raw_.empty()) return false;
  if (!utf16_) {
    text += raw_;
    raw_.clear();
    return true;
  }
  char* from = raw_.data();
  size_t left = raw_.size();
  size_t room = 2 * left;
  text.resize(text.size() + room);
  char* to = &text[text.size() - room];
  if (::iconv(utf16_.get(), &from, &left, &to, &room) == static_cast<size_t>(-1) &&
      (errno != EINVAL || !more)) {
    throw InputError("{} starts as UTF-16, but does not go on so; save it as UTF-8",
                     file_.path().native());
  }
  text.resize(text.size() - room);
  raw_.erase(0, raw_.size() - left);
  return true;
}

}  // namespace sgang::engine
