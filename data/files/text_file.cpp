#include "data/files/text_file.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/encoding.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

MappedFile as_utf8_file(const Path& path, const Path& scratch) {
  MappedFile original(path);
  if (!is_wide_text(original.bytes())) return original;
  const File converted = File::nameless(is_directory(scratch) ? scratch : std::filesystem::temp_directory_path());
  int64_t size = 0;
  narrow_text(original.bytes(), path.string(), [&](std::string_view piece, std::string_view read) {
    converted.write_at(std::exchange(size, size + std::ssize(piece)), std::as_bytes(std::span(piece)));
    original.release(read);
  });
  return MappedFile(converted);
}

}  // namespace

TextFile::TextFile(const Path& path, const Path& scratch)
    : file_(as_utf8_file(path, scratch)), text_(without_byte_order_mark(file_.bytes())), released_(text_.data()) {
  if (text_.substr(0, 1 << 16).find('\0') != std::string_view::npos) {
    refuse(
        "{}: is not text, since it holds zero bytes. Unpack a compressed file, save UTF-16 with a byte order mark, "
        "and end the name of a file of uint16 ids with .bin.",
        path.string());
  }
}

void TextFile::release_up_to(std::string_view part) {
  const char* end = part.data() + part.size();
  file_.release({std::exchange(released_, end), end});
}

std::string_view TextFile::line_end() {
  constexpr size_t step = 4 << 20;
  bool has_pairs = false;
  bool has_returns = false;
  for (size_t first = 0; first < text_.size(); first += step) {
    const std::string_view part = text_.substr(first, step);
    for (size_t at = part.find('\n'); at != std::string_view::npos; at = part.find('\n', at + 1)) {
      if (first + at == 0 || text_[first + at - 1] != '\r') return "\n";
      has_pairs = true;
    }
    has_returns = has_returns || part.find('\r') != std::string_view::npos;
    file_.release(part);
  }
  if (has_pairs) return "\r\n";
  return has_returns ? "\r" : "\n";
}

Records::Records(std::string_view text, std::string source) : rest_(text), source_(std::move(source)) {
  skip_blank();
  in_array_ = rest_.starts_with('[');
  if (in_array_) skip(1);
}

// A line ends with LF, CRLF or CR; JSON allows none of them inside a string.
void Records::skip(size_t count) {
  count = std::min(count, rest_.size());
  for (size_t at = 0; at < count; ++at)
    line_ += rest_[at] == '\n' || (rest_[at] == '\r' && rest_.substr(at + 1, 1) != "\n") ? 1 : 0;
  rest_.remove_prefix(count);
}

void Records::skip_blank() { skip(rest_.find_first_not_of(" \t\r\n")); }

void Records::fail(const std::string& what) const { refuse("{}: line {}: {}", source_, line_, what); }

std::optional<Piece> Records::next() {
  skip_blank();
  if (in_array_) return next_member();
  if (rest_.empty()) return std::nullopt;
  const std::string_view reach = rest_.substr(0, longest_piece + 1);
  const Piece record{{reach.begin(), std::ranges::find_if(reach, [](char c) { return c == '\n' || c == '\r'; })},
                     line_};
  if (record.text.size() > longest_piece) fail(fmt::format("is longer than {}.", format_bytes(longest_piece)));
  rest_.remove_prefix(record.text.size());
  return record;
}

std::optional<Piece> Records::next_member() {
  const bool separated = std::exchange(at_first_, false) || rest_.starts_with(',');
  if (rest_.starts_with(',')) skip(1);
  skip_blank();
  if (rest_.starts_with(']')) {
    skip(1);
    skip_blank();
    if (!rest_.empty()) fail("follows the end of the array. A file is one array of rows, or has one row in each line.");
    in_array_ = false;
    return std::nullopt;
  }
  if (rest_.empty()) fail("the file ends inside its array. Was it copied in full?");
  if (!separated) fail("a comma is missing between two rows.");
  if (rest_.front() != '{')
    fail(R"(is no JSON object. Each member of the array must be one row, such as {"text": "..."}.)");

  bool in_string = false;
  for (size_t at = 0, depth = 0; at < std::min(rest_.size(), longest_piece); ++at) {
    const char letter = rest_[at];
    if (letter == '"') in_string = !in_string;
    if (in_string) {
      at += letter == '\\' ? 1 : 0;
    } else if (letter == '{') {
      ++depth;
    } else if (letter == '}' && --depth == 0) {
      const Piece record{rest_.substr(0, at + 1), line_};
      skip(at + 1);
      return record;
    }
  }
  fail(fmt::format("the row that starts here does not end {}.",
                   rest_.size() > longest_piece ? "within " + format_bytes(longest_piece) : "before the file does"));
}

std::optional<Piece> Runs::next() {
  if (rest_.empty()) return std::nullopt;
  size_t length = 64 << 10;
  // Never inside a CRLF, which may become one LF.
  while (length < rest_.size() && (rest_[length - 1] == '\r' || !tokenizer_.can_cut(rest_, length))) {
    if (++length > longest_piece) {
      refuse("{}: line {}: runs on for {} with no space or line end to cut it at.", source_, line_,
             format_bytes(longest_piece));
    }
  }
  const Piece run{rest_.substr(0, length), line_};
  rest_.remove_prefix(run.text.size());
  line_ += std::ranges::count(run.text, '\n');
  return run;
}

}  // namespace shardwise
