#include "engine/data/reader.h"

#include <isa-l/igzip_lib.h>

#include <array>
#include <cstring>

#include "base/error.h"
#include "engine/data/storage.h"

namespace sgang::engine {
namespace {

bool starts_gzip(const uint8_t* bytes, size_t size) {
  return size >= 2 && bytes[0] == 0x1F && bytes[1] == 0x8B;
}

}  // namespace

// Inflates the members of a gzip file one after another. Like gzip, it ignores what follows them.
class FileReader::Gzip {
 public:
  Gzip(int file, const fs::path& path) : file_(file), path_(path) {
    ::isal_inflate_init(&state_);
    state_.next_in = input_.data();
    start_member();
  }

  size_t read(uint8_t* into, size_t size) {
    size_t got = 0;
    while (got < size && (state_.block_state != ISAL_BLOCK_FINISH || start_member())) {
      const bool input_ended = state_.avail_in == 0 && !read_input();
      state_.next_out = into + got;
      state_.avail_out = std::min<size_t>(size - got, INT32_MAX);
      if (::isal_inflate(&state_) != ISAL_DECOMP_OK)
        refuse("damaged: the gzip stream does not decode");
      const size_t before = std::exchange(got, state_.next_out - into);
      if (input_ended && got == before && state_.block_state != ISAL_BLOCK_FINISH)
        refuse("truncated: the gzip stream ends early");
    }
    return got;
  }

 private:
  // False at the end of the file.
  bool read_input() {
    const size_t kept = state_.avail_in;
    std::memmove(input_.data(), state_.next_in, kept);
    const size_t got = read_fully(file_, input_.data() + kept, input_.size() - kept, path_);
    state_.next_in = input_.data();
    state_.avail_in = kept + got;
    input_left_ = kept + got == input_.size();
    return got > 0;
  }

  bool start_member() {
    // ISA-L must be given a member's header in one piece.
    if (input_left_ && state_.avail_in < input_.size() / 2) read_input();
    if (!starts_gzip(state_.next_in, state_.avail_in)) return false;
    ::isal_inflate_reset(&state_);
    state_.crc_flag = ISAL_GZIP;
    return true;
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError("{}: {}; fetch or copy the file again", path_.native(), cause);
  }

  int file_;
  const fs::path& path_;
  inflate_state state_{};
  std::array<uint8_t, size_t{256} << 10> input_{};
  bool input_left_ = true;
};

FileReader::FileReader(const fs::path& path) : path_(path), file_(open_input(path)) {
  std::array<uint8_t, 2> start{};
  const size_t size = std::min<uint64_t>(start.size(), size_of(file_, path_));
  read_at(file_, path_, 0, start.data(), size);
  if (starts_gzip(start.data(), size)) gzip_ = std::make_unique<Gzip>(file_.get(), path_);
}

FileReader::~FileReader() = default;

size_t FileReader::read(void* into, size_t size) {
  return gzip_ ? gzip_->read(static_cast<uint8_t*>(into), size)
               : read_fully(file_.get(), into, size, path_);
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
