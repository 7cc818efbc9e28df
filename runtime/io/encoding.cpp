#include "runtime/io/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <system_error>
#include <utility>

#include "runtime/error.h"

namespace shardwise {

void TextDecoder::read_byte_order_mark() {
  using namespace std::string_view_literals;
  if (pending_.starts_with("\xff\xfe\0\0"sv) || pending_.starts_with("\0\0\xfe\xff"sv)) {
    encoding_ = "UTF-32";
  } else if (pending_.starts_with("\xff\xfe") || pending_.starts_with("\xfe\xff")) {
    encoding_ = "UTF-16";
  } else {
    encoding_ = "UTF-8";
    pending_.erase(0, pending_.size() - without_byte_order_mark(pending_).size());
    return;
  }
  iconv_t opened = ::iconv_open("UTF-8", encoding_);  // iconv reads the mark, and drops it
  if (reinterpret_cast<intptr_t>(opened) == -1)
    throw std::system_error(errno, std::generic_category(), fmt::format("{}: cannot convert {}", source_, encoding_));
  converter_.reset(opened, ::iconv_close);
}

std::string TextDecoder::decode(std::string_view bytes, bool is_last) {
  constexpr size_t longest_mark = 4;
  pending_ += bytes;
  if (encoding_ == nullptr && pending_.size() < longest_mark && !is_last) return "";
  if (encoding_ == nullptr) read_byte_order_mark();
  if (!converter_) return std::exchange(pending_, "");

  std::string text(2 * pending_.size(), '\0');
  char* in = pending_.data();
  char* out = text.data();
  size_t unread = pending_.size();
  size_t room = text.size();
  const bool is_broken = ::iconv(converter_.get(), &in, &unread, &out, &room) == SIZE_MAX && errno == EILSEQ;
  text.resize(text.size() - room);
  pending_.erase(0, pending_.size() - unread);
  line_ += std::ranges::count(text, '\n');
  if (is_broken || (is_last && unread > 0))
    refuse("{}: line {}: is not valid {}, which the file's first bytes announce.", source_, line_, encoding_);
  return text;
}

std::string_view without_byte_order_mark(std::string_view utf8) {
  return utf8.starts_with("\xef\xbb\xbf") ? utf8.substr(3) : utf8;
}

}  // namespace shardwise
