#pragma once

#include <memory>
#include <string>

#include "base/decoder.h"
#include "base/file.h"

namespace sgang::engine {

// A file from its start, plain or gzipped.
class FileReader {
 public:
  explicit FileReader(const fs::path& path);
  ~FileReader();

  bool gzipped() const { return gzip_ != nullptr; }
  // Less than `size` only at the end.
  size_t read(void* into, size_t size);
  const fs::path& path() const { return path_; }

 private:
  class Gzip;

  fs::path path_;
  Fd file_;
  std::unique_ptr<Gzip> gzip_;
};

// A text file as UTF-8. It refuses what is not text.
class TextReader {
 public:
  explicit TextReader(const fs::path& path) : file_(path), decoder_(path) {}

  // Appends the next piece, in whole characters. False at the end.
  bool append_to(std::string& text);

 private:
  FileReader file_;
  Decoder decoder_;
  std::string raw_;
};

}  // namespace sgang::engine
