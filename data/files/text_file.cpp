#include "data/files/text_file.h"

#include <algorithm>
#include <array>

#include "runtime/error.h"
#include "runtime/io/encoding.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr size_t inspected_start = 1 << 16;
constexpr std::string_view blanks = " \t\r\n";

// Reads a stream until it has `count` bytes or more.
std::string start_of(ByteStream& stream, size_t count) {
  std::string start;
  for (std::string piece; start.size() < count && !(piece = stream.next()).empty();) start += piece;
  return start;
}

class DecodedText final : public ByteStream {
 public:
  explicit DecodedText(const SteadyFile& file) : bytes_(open_bytes(file)), decoder_(file.path().string()) {}

  std::string next() override {
    for (;;) {
      const std::string bytes = bytes_->next();
      std::string text = decoder_.decode(bytes, /*is_last=*/bytes.empty());
      if (!text.empty() || bytes.empty()) return text;
    }
  }
  double progress() const override { return bytes_->progress(); }

 private:
  std::unique_ptr<ByteStream> bytes_;
  TextDecoder decoder_;
};

std::string_view line_end_of(std::string_view start) {
  for (size_t at = start.find('\n'); at != std::string_view::npos; at = start.find('\n', at + 1)) {
    if (at == 0 || start[at - 1] != '\r') return "\n";
  }
  // A CR at the very end of the excerpt may be half of a CRLF.
  const bool has_only_returns = start.find('\n') == std::string_view::npos && start.find('\r') < inspected_start - 1;
  return has_only_returns ? "\r" : "\r\n";
}

}  // namespace

TextFile::TextFile(const Path& path) : original_(path) {
  std::string start = start_of(*open(), inspected_start).substr(0, inspected_start);
  if (start.find('\0') != std::string::npos) {
    refuse(
        "{}: is not text, since it holds zero bytes. Unpack any archive but gzip and zstd, save UTF-16 with a byte "
        "order mark, and end the name of a file of uint16 ids with .bin.",
        path.string());
  }
  line_end_ = line_end_of(start);
  std::erase_if(start, [](char letter) { return blanks.find(letter) != std::string_view::npos; });
  starts_like_json_ = start.starts_with("{\"") || start.starts_with("[{\"");
}

std::unique_ptr<ByteStream> TextFile::open() const { return std::make_unique<DecodedText>(original_); }

std::string_view TextWindow::ahead(size_t count) {
  if (buffer_.size() - passed_ < count) {
    const std::string more = start_of(*text_, count - (buffer_.size() - passed_));
    if (!more.empty()) buffer_.erase(0, std::exchange(passed_, 0)) += more;
    read_ += std::ssize(more);
  }
  return std::string_view(buffer_).substr(passed_);
}

// A line ends with LF, CRLF or CR.
Piece TextWindow::take(size_t count) {
  Piece piece{buffer_.substr(passed_, count), line_};
  passed_ += piece.text.size();
  piece.end = read_ - static_cast<int64_t>(buffer_.size() - passed_);
  piece.progress = text_->progress();
  for (const char letter : piece.text) {
    line_ += letter == '\r' || (letter == '\n' && !after_return_) ? 1 : 0;
    after_return_ = letter == '\r';
  }
  return piece;
}

void TextWindow::fail(const std::string& what) const { refuse("{} {}: {}", place_, line_, what); }

Records::Records(TextWindow window) : window_(std::move(window)) { in_array_ = skip('['); }

// Files that have been joined keep the byte order mark of each.
void Records::skip_blank() {
  for (size_t count = 1; count > 0;) {
    const std::string_view text = window_.ahead(3);
    count = std::max(std::min(text.find_first_not_of(blanks), text.size()),
                     text.size() - without_byte_order_mark(text).size());
    window_.take(count);
  }
}

bool Records::skip(char letter) {
  skip_blank();
  if (!window_.ahead(1).starts_with(letter)) return false;
  window_.take(1);
  return true;
}

// False at the end of the array.
bool Records::reach_next_member() {
  const bool separated = skip(',') || at_first_;
  at_first_ = false;
  in_array_ = !skip(']');
  skip_blank();
  const bool at_end = window_.ahead(1).empty();
  if (!in_array_ && !at_end)
    window_.fail("follows the end of the array. A file is one array of rows, or has one row in each line.");
  if (in_array_ && at_end) window_.fail("the file ends inside its array. Was it copied in full?");
  if (in_array_ && !separated) window_.fail("a comma is missing between two rows.");
  return in_array_;
}

std::optional<Piece> Records::next() {
  if (in_array_ && !reach_next_member()) return std::nullopt;
  skip_blank();
  if (window_.ahead(1).empty()) return std::nullopt;
  if (window_.ahead(1).front() != '{') {
    window_.fail(fmt::format(R"(is no JSON object. Each {} must be one row, such as {{"text": "..."}}.)",
                             in_array_ ? "member of the array" : "line"));
  }
  return take_object();
}

// A string that its line leaves open ends the object there, and the parser then says what is wrong with it.
Records::Extent Records::scan_object() {
  Extent extent;
  std::string_view text;
  bool in_string = false;
  for (size_t at = 0, depth = 0; at <= longest_piece; ++at) {
    if (at >= text.size()) text = window_.ahead(at + 1);
    if (at >= text.size())
      window_.fail("the row that starts here is not valid JSON, since it does not end before the file does.");
    const char letter = text[at];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      extent.length = at;
      if (letter == '\n' || letter == '\r') return extent;
      at += letter == '\\' ? 1 : 0;
    } else if (letter == '{' || letter == '}') {
      depth = letter == '{' ? depth + 1 : depth - 1;
      extent.length = at + 1;
      if (depth == 0) return extent;
    } else if (letter == 'N' || letter == 'I') {
      extent.capitals.push_back(text[at - 1] == '-' ? at - 1 : at);
    }
  }
  window_.fail(fmt::format("the row that starts here does not end within {}.", format_bytes(longest_piece)));
}

// In JSON Lines, the parser also gets the rest of the line, which may be a comment, unless the next row starts there.
Piece Records::take_object() {
  constexpr size_t reach = 4096;
  constexpr std::array<std::string_view, 3> non_numbers{"NaN", "Infinity", "-Infinity"};
  const Extent extent = scan_object();
  const std::string_view rest = window_.ahead(extent.length + reach).substr(extent.length, reach);
  const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
  const std::string_view next =
      without_byte_order_mark(line.substr(std::min(line.find_first_not_of(blanks), line.size())));
  Piece record = window_.take(extent.length + (in_array_ || next.starts_with('{') ? 0 : line.size()));
  if (extent.capitals.empty()) return record;

  const std::string original = std::exchange(record.text, "");
  size_t copied = 0;
  for (const size_t at : extent.capitals) {
    const auto* word = std::ranges::find_if(
        non_numbers, [&](std::string_view one) { return original.compare(at, one.size(), one) == 0; });
    if (word == non_numbers.end() || at < copied) continue;
    record.text.append(original, copied, at - copied).append("null");
    copied = at + word->size();
  }
  record.text.append(original, copied);
  return record;
}

std::optional<Piece> Runs::next() {
  constexpr size_t margin = 1024;  // more than Tokenizer::can_cut() looks at
  size_t length = 64 << 10;
  std::string_view text = window_.ahead(length + margin);
  if (text.empty()) return std::nullopt;
  // Never inside a CRLF, which may become one LF.
  while (length < text.size() && (text[length - 1] == '\r' || !tokenizer_.can_cut(text, length))) {
    if (++length > longest_piece)
      window_.fail(fmt::format("runs on for {} with no space or line end to cut it at.", format_bytes(longest_piece)));
    text = window_.ahead(length + margin);
  }
  return window_.take(length);
}

}  // namespace shardwise
