// A file is TFRecords, each of which holds an Event in the wire format of protocol buffers. The few
// fields that are needed are written here, which spares the nodes that library.

#include "engine/metrics/events.h"

#include <fcntl.h>

#include <bit>

#include "base/clock.h"
#include "base/error.h"
#include "base/outage.h"
#include "base/text.h"

namespace sgang::engine {
namespace {

template <typename T>
std::string bytes_of(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}

std::string varint(uint64_t value) {
  std::string bytes;
  for (; value >= 128; value >>= 7) bytes += static_cast<char>(value | 128);
  return bytes + static_cast<char>(value);
}

std::string whole_field(int number, uint64_t value) { return varint(number << 3) + varint(value); }
std::string double_field(int number, double value) {
  return varint(number << 3 | 1) + bytes_of(value);
}
std::string float_field(int number, float value) {
  return varint(number << 3 | 5) + bytes_of(value);
}
std::string nested_field(int number, std::string_view bytes) {
  return varint(number << 3 | 2) + varint(bytes.size()) + std::string(bytes);
}

// The bytes, and their CRC-32C as TFRecord masks it.
std::string checked(const std::string& bytes) {
  uint32_t crc = ~0U;
  for (const char byte : bytes) {
    crc ^= static_cast<uint8_t>(byte);
    for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (0x82f63b78 & -(crc & 1));
  }
  return bytes + bytes_of(std::rotr(~crc, 15) + 0xa282ead8);
}

enum EventField : uint8_t {
  wall_time = 1,
  step_number,
  file_version,
  summary = 5,
  session_log = 7
};

}  // namespace

void EventFile::open(int64_t now_ms) {
  try {
    path_ = directory_ / fmt::format("events.out.tfevents.{}.{:03}{}", now_ms / 1000, now_ms % 1000,
                                     random_hex(4));
    size_ = 0;
    outlast_outage([this] {
      make_subdirectory(directory_);
      file_ = open_file(path_, O_WRONLY | O_CREAT);
    });
  } catch (const Error& error) {
    file_ = {};
    log_line(fmt::format("warning: no events for TensorBoard: {}", error.what()));
  }
}

void EventFile::start_at(uint64_t step) {
  queue([this, now_ms = unix_ms()] { open(now_ms); });
  constexpr int status = 1;
  constexpr int start = 1;
  write(0, nested_field(file_version, "brain.Event:2"));
  write(step, nested_field(session_log, whole_field(status, start)));
}

void EventFile::add(uint64_t step, const Scalars& scalars) {
  std::string values;
  for (const auto& [tag, value] : scalars) {
    values += nested_field(1, nested_field(1, tag) + float_field(2, static_cast<float>(value)));
  }
  write(step, nested_field(summary, values));
}

void EventFile::write(uint64_t step, const std::string& fields) {
  const std::string event = double_field(wall_time, static_cast<double>(unix_ms()) / 1000) +
                            whole_field(step_number, step) + fields;
  queue([this, record = checked(bytes_of<uint64_t>(event.size())) + checked(event)] {
    if (file_) append(record);
  });
}

void EventFile::append(std::string_view record) {
  bool again = false;
  try {
    outlast_outage([&] {
      // The handle may be stale, and part of the record written.
      if (std::exchange(again, true)) {
        file_ = open_file(path_, O_WRONLY);
        ::lseek(file_.get(), size_, SEEK_SET);
      }
      if (!write_fully(file_.get(), record)) throw_errno("cannot write {}", path_.native());
    });
    size_ += std::ssize(record);
  } catch (const Error& error) {
    log_line(fmt::format("warning: no more events for TensorBoard: {}", error.what()));
    file_ = {};
  }
}

void EventFile::queue(std::function<void()> work) {
  const std::scoped_lock lock(mutex_);
  queued_.push_back(std::move(work));
  if (!std::exchange(writing_, true))
    writer_ = std::async(std::launch::async, &EventFile::work_off, this);
}

void EventFile::work_off() {
  for (std::unique_lock lock(mutex_); (writing_ = !queued_.empty()); lock.lock()) {
    const std::function<void()> work = std::move(queued_.front());
    queued_.pop_front();
    lock.unlock();
    work();
  }
}

}  // namespace sgang::engine
