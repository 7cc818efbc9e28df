#include "data/files/token_file.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "data/files/cache_folder.h"
#include "data/files/megatron.h"
#include "data/files/table.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr size_t inspected_bytes = 1 << 16;  // of a file's start, to tell what it holds

template <class Word>
Word word_at(std::string_view bytes, int64_t index) {
  Word word = 0;
  std::memcpy(&word, bytes.data() + index * sizeof(Word), sizeof(Word));
  return word;
}

// An id that no vocabulary has becomes -1 or less.
template <class Word>
void decode(std::string_view bytes, std::span<int32_t> ids) {
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const auto id = word_at<Word>(bytes, i);
    ids[i] = std::in_range<int32_t>(id) ? static_cast<int32_t>(id) : -1;
  }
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
    : path_(path), cache_(options.cache), file_(path), vocabulary_(options.vocabulary), bytes_(file_.size()) {
  const bool is_bin = lowercase_extension(path) == ".bin";
  if (const Path index = Path(path).replace_extension(".idx"); is_bin && exists(index)) {
    open_megatron(index);
  } else if (const LlmcHeader header = LlmcHeader::of(file_); header.is_llmc()) {
    open_llmc(header);
  } else if (is_bin) {
    open_bare();
  } else {
    open_text(options);
  }
  if (width_ <= 2 && !is_signed_) possible_ids_ = std::min(possible_ids_, int64_t{1} << (8 * width_));
}

void TokenFile::open_llmc(const LlmcHeader& header) {
  format_ = Format::llmc;
  offset_ = sizeof(header);
  bytes_ -= offset_;
  width_ = header.width();
  if (bytes_ < 0) refuse("{}: ends inside its llm.c header.", path_.string());
  if (header.version != header.known_version()) {
    refuse("{}: is an llm.c shard of version {}, but its magic number goes with version {}.", path_.string(),
           header.version, header.known_version());
  }
  if (bytes_ != header.tokens * width_) {
    refuse(
        "{}: its header promises {} of {} bytes each, but {} follow. It is cut short, or its ids have another width.",
        path_.string(), counted(header.tokens, "token"), width_, counted(bytes_, "byte"));
  }
}

void TokenFile::open_bare() {
  format_ = Format::bare;
  const std::string start = file_.read(0, inspected_bytes);
  if (looks_like_text(start)) {
    refuse("{}: holds text, but a .bin file is read as uint16 ids. Give it another ending, such as .txt.",
           path_.string());
  }
  if (bytes_ % 2 != 0) refuse("{}: has an odd number of bytes, but a .bin file holds uint16 ids.", path_.string());
  if (looks_wider_than_uint16(start)) {
    refuse(
        "{}: seems to hold 32- or 64-bit ids, but a .bin file without a header holds uint16. Save them as uint16, "
        "or as an llm.c shard of uint32.",
        path_.string());
  }
}

void TokenFile::open_megatron(const Path& index) {
  format_ = Format::megatron;
  const MegatronIds ids = read_megatron_index(index, bytes_);
  width_ = ids.width;
  is_signed_ = ids.is_signed;
}

void TokenFile::open_text(const DataOptions& options) {
  const CachedFile& cached = cached_.emplace(path_, options);
  format_ = cached.format() ? Format::json_text : Format::text;
  if (table_kind(path_)) format_ = Format::table_text;
  file_ = cached.file();
  offset_ = cached.tokens().offset;
  bytes_ = cached.tokens().bytes;
  width_ = cached.token_bytes();
  possible_ids_ = options.tokenizer().size();
}

std::string TokenFile::fingerprint(Coverage coverage) const {
  return coverage == Coverage::whole ? content_hash(file_, cache_, offset_, bytes_)
                                     : sampled_hash(file_, offset_, bytes_);
}

void TokenFile::read(int64_t first, std::span<int32_t> ids) const {
  const std::string bytes = file_.read(offset_ + first * width_, std::ssize(ids) * width_);
  switch (width_) {
    case 1: (is_signed_ ? decode<int8_t> : decode<uint8_t>)(bytes, ids); break;
    case 2: (is_signed_ ? decode<int16_t> : decode<uint16_t>)(bytes, ids); break;
    default: (width_ == 4 ? decode<int32_t> : decode<int64_t>)(bytes, ids);
  }
  const auto bad = std::ranges::find_if(ids, [&](int32_t id) { return id < 0 || id >= vocabulary_; });
  if (bad == ids.end()) return;
  refuse("{}: token {} has {}, but the model's vocabulary has only {} entries. {}", path_.string(),
         first + (bad - ids.begin()), *bad < 0 ? "a negative or huge id" : fmt::format("id {}", *bad), vocabulary_,
         has_text() ? fmt::format("The tokenizer needs {}.", possible_ids_)
                    : "Was it made with another tokenizer, or in another width?");
}

}  // namespace shardwise
