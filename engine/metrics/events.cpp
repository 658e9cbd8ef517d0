// A file is TFRecords, each of which holds one of TensorBoard's Event messages.

#include "engine/metrics/events.h"

#include <fcntl.h>
#include <isa-l/crc.h>

#include <bit>
#include <protozero/pbf_writer.hpp>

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

// The bytes, and their CRC-32C as TFRecord masks it.
std::string with_crc(std::string bytes) {
  const uint32_t crc =
      ~::crc32_iscsi(reinterpret_cast<uint8_t*>(bytes.data()), static_cast<int>(bytes.size()), ~0U);
  return bytes + bytes_of(std::rotr(crc, 15) + 0xa282ead8);
}

// The numbers in TensorBoard's event.proto and summary.proto.
enum EventField : uint8_t {
  wall_time = 1,
  step_number = 2,
  file_version = 3,
  summary = 5,
  session_log = 7
};
constexpr int summary_value = 1;
constexpr int value_tag = 1;
constexpr int value_number = 2;
constexpr int session_status = 1;
constexpr int session_start = 1;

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
  write(0, file_version, "brain.Event:2");
  std::string session;
  protozero::pbf_writer(session).add_enum(session_status, session_start);
  write(step, session_log, session);
}

void EventFile::add(uint64_t step, const Scalars& scalars) {
  std::string values;
  protozero::pbf_writer writer(values);
  for (const auto& [tag, number] : scalars) {
    protozero::pbf_writer value(writer, summary_value);
    value.add_string(value_tag, tag.data(), tag.size());
    value.add_float(value_number, static_cast<float>(number));
  }
  write(step, summary, values);
}

void EventFile::write(uint64_t step, uint32_t field, const std::string& content) {
  std::string event;
  protozero::pbf_writer writer(event);
  writer.add_double(wall_time, static_cast<double>(unix_ms()) / 1000);
  writer.add_uint64(step_number, step);
  writer.add_bytes(field, content);
  queue([this, record = with_crc(bytes_of<uint64_t>(event.size())) + with_crc(event)] {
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
