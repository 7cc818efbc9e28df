// A file of text as UTF-8, compressed or not, and the two ways to cut it up: into JSON records, or into runs to
// tokenise.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "data/files/byte_stream.h"
#include "data/tokenizer/tokenizer.h"

namespace shardwise {

// The most bytes in a record, or in text that has no place where it can be cut.
constexpr size_t longest_piece = 64 << 20;

class TextFile {
 public:
  explicit TextFile(const Path& path);

  const SteadyFile& original() const { return original_; }
  // From the start, without a byte order mark.
  std::unique_ptr<ByteStream> open() const;

  // "\r\n" or "\r" if every line in the first 64 KiB ends so, else "\n".
  std::string_view line_end() const { return line_end_; }
  // Whether it starts as JSON rows do: with {" or [{", and any white space.
  bool starts_like_json() const { return starts_like_json_; }

 private:
  SteadyFile original_;
  std::string_view line_end_;
  bool starts_like_json_ = false;
};

struct Piece {
  std::string text{};
  int64_t line = 0;     // where it starts
  int64_t end = 0;      // as an offset in the text
  double progress = 0;  // through the file
};

// Reads a file from start to end, and keeps only what has not been passed yet.
class TextWindow {
 public:
  // `line_name` is what messages call a line of the text.
  TextWindow(const Path& path, std::unique_ptr<ByteStream> text, const char* line_name = "line")
      : place_(path.string() + ": " + line_name), text_(std::move(text)) {}

  // What comes next: `count` bytes or more, unless the file ends sooner. It is valid until the next call.
  std::string_view ahead(size_t count);
  // Passes over text that ahead() has returned.
  Piece take(size_t count);
  // "FILE: line", for a number to follow.
  const std::string& place() const { return place_; }
  [[noreturn]] void fail(const std::string& what) const;

 private:
  std::string place_;
  std::unique_ptr<ByteStream> text_;
  std::string buffer_;
  size_t passed_ = 0;  // of the buffer
  int64_t read_ = 0;   // of the text
  int64_t line_ = 1;
  bool after_return_ = false;
};

// The objects of JSON Lines, or the members of one JSON array. They are only found here, so that several threads can
// parse them. NaN and Infinity, which Python writes for a missing number and the parser would refuse, become null.
class Records {
 public:
  explicit Records(TextWindow window);

  std::optional<Piece> next();
  const std::string& place() const { return window_.place(); }

 private:
  struct Extent {
    size_t length = 0;
    std::vector<size_t> capitals{};  // the places outside strings where NaN or Infinity may start
  };

  void skip_blank();
  bool skip(char letter);
  bool reach_next_member();
  Extent scan_object();
  Piece take_object();

  TextWindow window_;
  bool in_array_ = false;
  bool at_first_ = true;
};

// Runs of about 64 KiB that give the same ids as the whole text does.
class Runs {
 public:
  Runs(const TextFile& file, const Tokenizer& tokenizer)
      : window_(file.original().path(), file.open()), tokenizer_(tokenizer) {}

  std::optional<Piece> next();

 private:
  TextWindow window_;
  const Tokenizer& tokenizer_;
};

}  // namespace shardwise
