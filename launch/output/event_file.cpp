#include "launch/output/event_file.h"

#include <fmt/format.h>
#include <nmmintrin.h>

#include <bit>
#include <chrono>

namespace shardwise {
namespace {

// Field numbers, from TensorBoard's event.proto and summary.proto.
constexpr int event_time = 1;
constexpr int event_step = 2;
constexpr int event_file_version = 3;
constexpr int event_summary = 5;
constexpr int event_restart = 7;
constexpr int summary_value = 1;
constexpr int value_tag = 1;
constexpr int value_number = 2;
constexpr int restart_status = 1;

template <class Number>
std::string bytes_of(Number number) {
  return {reinterpret_cast<const char*>(&number), sizeof(number)};
}

std::string varint(uint64_t number) {
  std::string bytes;
  for (; number >= 0x80; number >>= 7) bytes += static_cast<char>(number | 0x80);
  return bytes + static_cast<char>(number);
}

// A field starts with its number and the kind of its encoding.
std::string field(uint64_t number, int64_t value) { return varint(number << 3) + varint(value); }
std::string field(uint64_t number, double value) { return varint(number << 3 | 1) + bytes_of(value); }
std::string field(uint64_t number, const std::string& value) {
  return varint(number << 3 | 2) + varint(value.size()) + value;
}
std::string field(uint64_t number, float value) { return varint(number << 3 | 5) + bytes_of(value); }

// The bytes, and their CRC-32C as TFRecord masks it.
__attribute__((target("sse4.2"))) std::string checked(const std::string& bytes) {
  uint32_t sum = ~0U;
  for (const char byte : bytes) sum = _mm_crc32_u8(sum, byte);
  return bytes + bytes_of(std::rotr(~sum, 15) + 0xa282ead8U);
}

std::chrono::duration<double> now() { return std::chrono::system_clock::now().time_since_epoch(); }

}  // namespace

// Readers take a folder's files in the order of their names.
EventFile::EventFile(const Path& folder, int64_t resumed_at)
    : file_(File::create(folder / fmt::format("events.out.tfevents.{:.6f}.shardwise", now().count()))) {
  write_event(0, field(event_file_version, std::string("brain.Event:2")));
  if (resumed_at > 0) write_event(resumed_at + 1, field(event_restart, field(restart_status, int64_t{1})));
}

void EventFile::write(const std::string& tag, int64_t step, double value) const {
  write_event(step, field(event_summary, field(summary_value, field(value_tag, tag) +
                                                                  field(value_number, static_cast<float>(value)))));
}

void EventFile::write_event(int64_t step, const std::string& content) const {
  const std::string event = field(event_time, now().count()) + field(event_step, step) + content;
  const std::string record = checked(bytes_of(uint64_t{event.size()})) + checked(event);
  file_.write_at(file_.size(), std::as_bytes(std::span(record)));
}

}  // namespace shardwise
