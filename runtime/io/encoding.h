// Text as editors save it: with a byte order mark, or in UTF-16 or UTF-32.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

namespace shardwise {

// Turns a file's bytes into UTF-8 without a byte order mark, a piece at a time. The mark names the encoding, and text
// without one is passed on as it is.
class TextDecoder {
 public:
  // `source` opens any error message.
  explicit TextDecoder(std::string source) : source_(std::move(source)) {}

  // Returns the text of the next bytes. A character that they cut off is held back, and refused if they are the last.
  std::string decode(std::string_view bytes, bool is_last);

 private:
  void read_byte_order_mark();

  std::string source_;
  std::string pending_;
  const char* encoding_ = nullptr;   // null until the first bytes have been seen
  std::shared_ptr<void> converter_;  // an iconv_t, or null for UTF-8
  int64_t line_ = 1;
};

std::string_view without_byte_order_mark(std::string_view utf8);

}  // namespace shardwise
