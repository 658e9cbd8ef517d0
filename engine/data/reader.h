#pragma once

#include <iconv.h>
#include <zlib.h>

#include <memory>
#include <string>

#include "base/file.h"

namespace sgang::engine {

// A file from its start, plain or gzipped.
class FileReader {
 public:
  explicit FileReader(const fs::path& path);

  bool gzipped() { return ::gzdirect(file_.get()) == 0; }
  // Less than `size` only at the end.
  size_t read(void* into, size_t size);
  const fs::path& path() const { return path_; }

 private:
  fs::path path_;
  std::unique_ptr<gzFile_s, decltype(&::gzclose)> file_{nullptr, ::gzclose};
};

// A text file without its byte order mark. UTF-16 becomes UTF-8, and the rest is left unchecked.
class TextReader {
 public:
  explicit TextReader(const fs::path& path);

  // Appends the next piece, which may end inside a character. False at the end.
  bool append_to(std::string& text);

 private:
  bool refill();

  FileReader file_;
  std::string raw_;
  std::unique_ptr<void, decltype(&::iconv_close)> utf16_{nullptr, ::iconv_close};
};

}  // namespace sgang::engine
