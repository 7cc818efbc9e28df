// A file of text as UTF-8, mapped, and the two ways to cut it up: into JSON records, or into runs to tokenise.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "data/tokenizer/tokenizer.h"
#include "runtime/io/file.h"

namespace shardwise {

// The most bytes in a record, or in text that has no place where it can be cut.
constexpr size_t longest_piece = 64 << 20;

class TextFile {
 public:
  // UTF-16 and UTF-32 are converted to a nameless file in `scratch`, or if that is no folder among the temporary files.
  TextFile(const Path& path, const Path& scratch);

  std::string_view text() const { return text_; }
  // Hands back the memory of all that lies before `part`'s end.
  void release_up_to(std::string_view part);
  // "\r\n" or "\r" if every line ends so, else "\n".
  std::string_view line_end();

 private:
  MappedFile file_;
  std::string_view text_;
  const char* released_ = nullptr;
};

// The text files that are being opened as sets. Several steps look at a file's first rows before it is tokenised, and
// with this they share one conversion of its encoding.
class TextFiles {
 public:
  std::string_view peek(const Path& path, const Path& scratch) { return open(path, scratch)->second.text(); }
  // For the last of those steps.
  TextFile take(const Path& path, const Path& scratch) {
    return std::move(files_.extract(open(path, scratch)).mapped());
  }

 private:
  using Files = std::map<Path, TextFile>;
  Files::iterator open(const Path& path, const Path& scratch) { return files_.try_emplace(path, path, scratch).first; }

  Files files_;
};

struct Piece {
  std::string_view text{};
  int64_t line = 0;  // where it starts
};

// The records of JSON Lines, or the members of one JSON array. They are found, not parsed.
class Records {
 public:
  Records(std::string_view text, std::string source);

  std::optional<Piece> next();

 private:
  void skip(size_t count);
  void skip_blank();
  std::optional<Piece> next_member();
  [[noreturn]] void fail(const std::string& what) const;

  std::string_view rest_;
  std::string source_;
  int64_t line_ = 1;
  bool in_array_ = false;
  bool at_first_ = true;
};

// Runs of about 64 KiB that give the same ids as the whole text does.
class Runs {
 public:
  Runs(std::string_view text, std::string source, const Tokenizer& tokenizer)
      : rest_(text), source_(std::move(source)), tokenizer_(tokenizer) {}

  std::optional<Piece> next();

 private:
  std::string_view rest_;
  std::string source_;
  const Tokenizer& tokenizer_;
  int64_t line_ = 1;
};

}  // namespace shardwise
