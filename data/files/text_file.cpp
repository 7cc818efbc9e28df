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

void replace_non_numbers(std::string& json) {
  constexpr std::array<std::string_view, 3> words{"NaN", "Infinity", "-Infinity"};
  if (json.find(words[0]) == std::string::npos && json.find(words[1]) == std::string::npos) return;
  std::string repaired;
  bool in_string = false;
  for (std::string_view rest = json; !rest.empty();) {
    if (rest.front() == '"') in_string = !in_string;
    const auto* word =
        std::ranges::find_if(words, [&](std::string_view one) { return !in_string && rest.starts_with(one); });
    const std::string_view part = word != words.end() ? *word : rest.substr(0, rest.front() == '\\' ? 2 : 1);
    repaired += word != words.end() ? "null" : part;
    rest.remove_prefix(part.size());
  }
  json = std::move(repaired);
}

// Reads a stream until it has `count` bytes or more.
std::string start_of(ByteStream& stream, size_t count) {
  std::string start;
  for (std::string piece; start.size() < count && !(piece = stream.next()).empty();) start += piece;
  return start;
}

class WithoutByteOrderMark final : public ByteStream {
 public:
  explicit WithoutByteOrderMark(std::unique_ptr<ByteStream> text)
      : text_(std::move(text)), start_(without_byte_order_mark(start_of(*text_, 4))) {}

  std::string next() override { return start_.empty() ? text_->next() : std::exchange(start_, ""); }
  double progress() const override { return text_->progress(); }

 private:
  std::unique_ptr<ByteStream> text_;
  std::string start_;
};

// `start` is what has been read of the stream so far.
File as_utf8_file(ByteStream& wide, std::string start, const Path& path, const Path& scratch) {
  const File file = File::nameless(is_directory(scratch) ? scratch : std::filesystem::temp_directory_path());
  Appender narrow(file);
  int64_t start_offset = 0;
  const auto read = [&](int64_t offset) {
    start.erase(0, offset - std::exchange(start_offset, offset));
    return start += start_of(wide, 4);
  };
  narrow_text(read, path.string(), [&](std::string_view piece) { narrow.add(piece.data(), piece.size()); });
  narrow.flush();
  return file;
}

}  // namespace

TextFile::TextFile(const Path& path, const Path& scratch) : original_(path) {
  const std::unique_ptr<ByteStream> bytes = open_bytes(original_);
  std::string start = start_of(*bytes, inspected_start);
  if (is_wide_text(start)) {
    converted_.emplace(as_utf8_file(*bytes, start, path, scratch));
    start = converted_->read(0, inspected_start);
  }
  start = without_byte_order_mark(start).substr(0, inspected_start);
  if (start.find('\0') != std::string::npos) {
    refuse(
        "{}: is not text, since it holds zero bytes. Unpack any archive but gzip and zstd, save UTF-16 with a byte "
        "order mark, "
        "and end the name of a file of uint16 ids with .bin.",
        path.string());
  }
  std::erase_if(start, [](char letter) { return blanks.find(letter) != std::string_view::npos; });
  starts_like_json_ = start.starts_with("{\"") || start.starts_with("[{\"");
}

std::unique_ptr<ByteStream> TextFile::open() const {
  return std::make_unique<WithoutByteOrderMark>(open_bytes(converted_.value_or(original_)));
}

std::string_view TextFile::line_end() const {
  bool has_pairs = false;
  bool has_returns = false;
  char before = 0;
  const std::unique_ptr<ByteStream> text = open();
  for (std::string part = text->next(); !part.empty(); part = text->next()) {
    for (size_t at = part.find('\n'); at != std::string::npos; at = part.find('\n', at + 1)) {
      if ((at > 0 ? part[at - 1] : before) != '\r') return "\n";
      has_pairs = true;
    }
    has_returns = has_returns || part.find('\r') != std::string::npos;
    before = part.back();
  }
  if (has_pairs) return "\r\n";
  return has_returns ? "\r" : "\n";
}

TextFile TextFiles::open(const Path& path, const Path& scratch) {
  constexpr size_t most_kept = 8;
  if (const auto kept = converted_.find(path); kept != converted_.end()) return kept->second;
  TextFile file(path, scratch);
  if (file.is_converted() && converted_.size() < most_kept) converted_.emplace(path, file);
  return file;
}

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
size_t Records::object_length() {
  std::string_view text;
  bool in_string = false;
  for (size_t at = 0, depth = 0; at <= longest_piece; ++at) {
    if (at >= text.size()) text = window_.ahead(at + 1);
    if (at >= text.size())
      window_.fail("the row that starts here is not valid JSON, since it does not end before the file does.");
    const char letter = text[at];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      if (letter == '\n' || letter == '\r') return at;
      at += letter == '\\' ? 1 : 0;
    } else if (letter == '{' || letter == '}') {
      depth = letter == '{' ? depth + 1 : depth - 1;
      if (depth == 0) return at + 1;
    }
  }
  window_.fail(fmt::format("the row that starts here does not end within {}.", format_bytes(longest_piece)));
}

// In JSON Lines, the parser also gets the rest of the line, which may be a comment, unless the next row starts there.
Piece Records::take_object() {
  constexpr size_t reach = 4096;
  size_t length = object_length();
  const std::string_view rest = window_.ahead(length + reach).substr(length, reach);
  const std::string_view line = rest.substr(0, rest.find_first_of("\r\n"));
  const std::string_view next =
      without_byte_order_mark(line.substr(std::min(line.find_first_not_of(blanks), line.size())));
  if (!in_array_ && !next.starts_with('{')) length += line.size();
  Piece record = window_.take(length);
  replace_non_numbers(record.text);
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
