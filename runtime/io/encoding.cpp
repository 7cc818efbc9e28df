#include "runtime/io/encoding.h"

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <memory>
#include <system_error>

#include "runtime/error.h"

namespace shardwise {
namespace {

using namespace std::string_view_literals;

bool is_utf32(std::string_view bytes) {
  return bytes.starts_with("\xff\xfe\0\0"sv) || bytes.starts_with("\0\0\xfe\xff"sv);
}

}  // namespace

bool is_wide_text(std::string_view bytes) {
  return bytes.starts_with("\xff\xfe") || bytes.starts_with("\xfe\xff") || is_utf32(bytes);
}

void narrow_text(const std::function<std::string(int64_t)>& read, const std::string& source,
                 const std::function<void(std::string_view)>& take) {
  std::string bytes = read(0);
  const char* encoding = is_utf32(bytes) ? "UTF-32" : "UTF-16";  // iconv reads the mark, and drops it
  iconv_t opened = ::iconv_open("UTF-8", encoding);
  if (reinterpret_cast<intptr_t>(opened) == -1) {
    throw std::system_error(errno, std::generic_category(), fmt::format("{}: cannot convert {}", source, encoding));
  }
  const std::unique_ptr<void, int (*)(iconv_t)> converter(opened, ::iconv_close);
  for (int64_t line = 1, offset = 0; !bytes.empty(); bytes = read(offset)) {
    std::string buffer(2 * bytes.size(), '\0');
    char* in = bytes.data();
    char* out = buffer.data();
    size_t unread = bytes.size();
    size_t room = buffer.size();
    ::iconv(opened, &in, &unread, &out, &room);
    // It stops before a character that is cut off or broken. The next round tells the two apart.
    if (unread == bytes.size())
      refuse("{}: line {}: is not valid {}, which the file's first bytes announce.", source, line, encoding);
    const std::string_view piece(buffer.data(), out);
    line += std::ranges::count(piece, '\n');
    take(piece);
    offset += in - bytes.data();
  }
}

std::string_view without_byte_order_mark(std::string_view utf8) {
  return utf8.starts_with("\xef\xbb\xbf") ? utf8.substr(3) : utf8;
}

std::string as_utf8(std::string bytes, const std::string& source) {
  if (!is_wide_text(bytes)) return bytes.erase(0, bytes.size() - without_byte_order_mark(bytes).size());
  std::string text;
  narrow_text([&](int64_t offset) { return bytes.substr(offset); }, source,
              [&](std::string_view piece) { text += piece; });
  return text;
}

}  // namespace shardwise
