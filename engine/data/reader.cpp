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

bool TextReader::append_to(std::string& text) {
  constexpr size_t piece = 64 << 10;
  const size_t held = raw_.size();
  raw_.resize(held + piece);
  const size_t got = file_.read(&raw_[held], piece);
  raw_.resize(held + got);
  decoder_.decode(raw_, got < piece, text);
  return got > 0;
}

}  // namespace sgang::engine
