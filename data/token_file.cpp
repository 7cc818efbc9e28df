#include "data/token_file.h"

#include <algorithm>
#include <cstring>

#include "runtime/error.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

constexpr uint32_t llmc_magic_16 = 20240520;
constexpr uint32_t llmc_magic_32 = 20240801;
constexpr size_t llmc_header_bytes = 1024;
constexpr size_t inspected_bytes = 1 << 16;  // of a file's start, to tell what it holds

template <class Word>
Word word_at(std::string_view bytes, int64_t index) {
  Word word = 0;
  std::memcpy(&word, bytes.data() + index * sizeof(Word), sizeof(Word));
  return word;
}

// Returns the largest id.
template <class Word>
uint32_t decode(std::string_view bytes, std::span<int32_t> ids) {
  uint32_t largest = 0;
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const uint32_t id = word_at<Word>(bytes, i);
    largest = std::max(largest, id);
    ids[i] = static_cast<int32_t>(id);
  }
  return largest;
}

// Wider ids read as uint16 show as real values with their tiny upper halves in between.
bool looks_wider_than_uint16(std::string_view bytes) {
  constexpr int64_t enough = 8;
  int64_t real_values = 0;
  for (int64_t pair = 0; pair < std::ssize(bytes) / 4; ++pair) {
    if (word_at<uint16_t>(bytes, 2 * pair + 1) > 3) return false;
    real_values += word_at<uint16_t>(bytes, 2 * pair) > 3 ? 1 : 0;
  }
  return real_values >= enough && real_values >= std::ssize(bytes) / 16;
}

// Real ids bring bytes of every value.
bool looks_like_text(std::string_view bytes) {
  const auto plain = [](unsigned char byte) {
    return (byte >= ' ' && byte < 127) || byte == '\n' || byte == '\r' || byte == '\t';
  };
  return bytes.size() >= 256 && std::ranges::all_of(bytes, plain);
}

}  // namespace

TokenFile::TokenFile(const Path& path, const DataOptions& options)
    : file_(path), vocabulary_(options.vocabulary), data_(file_.bytes()) {
  const uint32_t magic = data_.size() >= 4 ? word_at<uint32_t>(data_, 0) : 0;
  if (magic == llmc_magic_16 || magic == llmc_magic_32) {
    open_llmc();
  } else if (lowercase_extension(path) == ".bin") {
    open_bare();
  } else {
    open_text(options);
  }
  file_.release(file_.bytes().substr(0, inspected_bytes));
}

void TokenFile::open_llmc() {
  format_ = Format::llmc;
  if (data_.size() < llmc_header_bytes) refuse("{}: ends inside its llm.c header.", path().string());
  width_ = word_at<uint32_t>(data_, 0) == llmc_magic_16 ? 2 : 4;
  const uint32_t version = word_at<uint32_t>(data_, 1);
  const uint32_t known_version = width_ == 2 ? 1 : 7;
  const int64_t stated = word_at<uint32_t>(data_, 2);
  if (version != known_version) {
    refuse("{}: is an llm.c shard of version {}, but its magic number goes with version {}.", path().string(), version,
           known_version);
  }
  data_.remove_prefix(llmc_header_bytes);
  if (std::ssize(data_) != stated * width_) {
    refuse(
        "{}: its header promises {} of {} bytes each, but {} follow. It is cut short, or its ids have another width.",
        path().string(), counted(stated, "token"), width_, counted(std::ssize(data_), "byte"));
  }
}

void TokenFile::open_bare() {
  format_ = Format::bare;
  width_ = 2;
  if (exists(Path(path()).replace_extension(".idx"))) {
    refuse(
        "{}: has a Megatron .idx beside it, and shardwise does not read that format. If its ids are uint16, link "
        "it under another name.",
        path().string());
  }
  if (looks_like_text(data_.substr(0, inspected_bytes))) {
    refuse("{}: holds text, but a .bin file is read as uint16 ids. Give it another ending, such as .txt.",
           path().string());
  }
  if (data_.size() % 2 != 0)
    refuse("{}: has an odd number of bytes, but a .bin file holds uint16 ids.", path().string());
  if (looks_wider_than_uint16(data_.substr(0, inspected_bytes))) {
    refuse(
        "{}: seems to hold 32- or 64-bit ids, but a .bin file without a header holds uint16. Save them as uint16, "
        "or as an llm.c shard of uint32.",
        path().string());
  }
}

void TokenFile::open_text(const DataOptions& options) {
  data_ = without_byte_order_mark(data_, path());
  if (data_.substr(0, inspected_bytes).find('\0') != std::string_view::npos) {
    refuse(
        "{}: is not UTF-8 text, since it holds zero bytes. Unpack a compressed file, and end the name of a file of "
        "uint16 ids with .bin.",
        path().string());
  }
  if (!data_.empty()) end_token_ = options.end_token;
}

void TokenFile::read(int64_t first, std::span<int32_t> ids) const {
  if (first + std::ssize(ids) > stored()) {
    ids.back() = end_token_.value_or(0);
    ids = ids.first(ids.size() - 1);
  }
  const std::string_view bytes = data_.substr(first * width_, ids.size() * width_);
  const auto decoder = width_ == 1 ? decode<uint8_t> : (width_ == 2 ? decode<uint16_t> : decode<uint32_t>);
  const uint32_t largest = decoder(bytes, ids);
  file_.release(bytes);
  if (largest < vocabulary_) return;
  const auto bad = std::ranges::find_if(ids, [&](int32_t id) { return id < 0 || id >= vocabulary_; });
  refuse("{}: token {} has id {}, but the model's vocabulary has only {} entries. {}", path().string(),
         first + (bad - ids.begin()), static_cast<uint32_t>(*bad), vocabulary_,
         format_ == Format::text ? "Text as bytes needs 256."
                                 : "Was it made with another tokenizer, or in another width?");
}

}  // namespace shardwise
