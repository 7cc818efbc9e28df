#include "data/files/token_file.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <utility>

#include "data/files/cache.h"
#include "data/files/megatron.h"
#include "data/files/tokenize.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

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

// An id that no vocabulary has becomes -1 or less.
template <class Word>
void decode(std::string_view bytes, std::span<int32_t> ids) {
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const auto id = word_at<Word>(bytes, i);
    ids[i] = std::in_range<int32_t>(id) ? static_cast<int32_t>(id) : -1;
  }
}

uint32_t magic_of(std::string_view bytes) { return bytes.size() >= 4 ? word_at<uint32_t>(bytes, 0) : 0; }
bool is_llmc(std::string_view bytes) { return magic_of(bytes) == llmc_magic_16 || magic_of(bytes) == llmc_magic_32; }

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
    : path_(path), file_(path), vocabulary_(options.vocabulary), data_(file_.bytes()) {
  const bool is_bin = lowercase_extension(path) == ".bin";
  if (const Path index = Path(path).replace_extension(".idx"); is_bin && exists(index)) {
    open_megatron(index);
  } else if (is_llmc(data_)) {
    open_llmc();
  } else if (is_bin) {
    open_bare();
  } else {
    open_text(options);
  }
  if (width_ <= 2 && !is_signed_) possible_ids_ = std::min(possible_ids_, int64_t{1} << (8 * width_));
  file_.release(file_.bytes().substr(0, inspected_bytes));
}

void TokenFile::open_llmc() {
  format_ = Format::llmc;
  if (data_.size() < llmc_header_bytes) refuse("{}: ends inside its llm.c header.", path_.string());
  width_ = word_at<uint32_t>(data_, 0) == llmc_magic_16 ? 2 : 4;
  const uint32_t version = word_at<uint32_t>(data_, 1);
  const uint32_t known_version = width_ == 2 ? 1 : 7;
  const int64_t stated = word_at<uint32_t>(data_, 2);
  if (version != known_version) {
    refuse("{}: is an llm.c shard of version {}, but its magic number goes with version {}.", path_.string(), version,
           known_version);
  }
  data_.remove_prefix(llmc_header_bytes);
  if (std::ssize(data_) != stated * width_) {
    refuse(
        "{}: its header promises {} of {} bytes each, but {} follow. It is cut short, or its ids have another width.",
        path_.string(), counted(stated, "token"), width_, counted(std::ssize(data_), "byte"));
  }
}

void TokenFile::open_bare() {
  format_ = Format::bare;
  if (looks_like_text(data_.substr(0, inspected_bytes))) {
    refuse("{}: holds text, but a .bin file is read as uint16 ids. Give it another ending, such as .txt.",
           path_.string());
  }
  if (data_.size() % 2 != 0)
    refuse("{}: has an odd number of bytes, but a .bin file holds uint16 ids.", path_.string());
  if (looks_wider_than_uint16(data_.substr(0, inspected_bytes))) {
    refuse(
        "{}: seems to hold 32- or 64-bit ids, but a .bin file without a header holds uint16. Save them as uint16, "
        "or as an llm.c shard of uint32.",
        path_.string());
  }
}

void TokenFile::open_megatron(const Path& index) {
  format_ = Format::megatron;
  const MegatronIds ids = read_megatron_index(index, std::ssize(data_));
  width_ = ids.width;
  is_signed_ = ids.is_signed;
}

void TokenFile::open_text(const DataOptions& options) {
  const CachedFile cached(path_, options);
  format_ = cached.format() ? Format::json_text : Format::text;
  file_ = cached.file();
  data_ = cached.tokens();
  width_ = cached.token_bytes();
  possible_ids_ = options.tokenizer().size();
}

void TokenFile::read(int64_t first, std::span<int32_t> ids) const {
  const std::string_view bytes = data_.substr(first * width_, ids.size() * width_);
  switch (width_) {
    case 1: (is_signed_ ? decode<int8_t> : decode<uint8_t>)(bytes, ids); break;
    case 2: (is_signed_ ? decode<int16_t> : decode<uint16_t>)(bytes, ids); break;
    default: (width_ == 4 ? decode<int32_t> : decode<int64_t>)(bytes, ids);
  }
  file_.release(bytes);
  const auto bad = std::ranges::find_if(ids, [&](int32_t id) { return id < 0 || id >= vocabulary_; });
  if (bad == ids.end()) return;
  refuse("{}: token {} has {}, but the model's vocabulary has only {} entries. {}", path_.string(),
         first + (bad - ids.begin()), *bad < 0 ? "a negative or huge id" : fmt::format("id {}", *bad), vocabulary_,
         has_text() ? fmt::format("The tokenizer needs {}.", possible_ids_)
                    : "Was it made with another tokenizer, or in another width?");
}

int64_t write_shard(const Path& output, const std::vector<Path>& inputs, const DataOptions& options) {
  if (exists(output) && !is_llmc(MappedFile(output).bytes())) {
    refuse("{}: exists and is no llm.c shard, so it is not replaced. Name another output.", output.string());
  }
  const bool narrow = options.tokenizer().size() <= 1 << 16;
  NewFile file(output);
  Appender tokens(file.file(), llmc_header_bytes);
  int64_t count = 0;
  for (const Path& input : inputs) {
    if (lowercase_extension(input) == ".bin") refuse("{}: a .bin file holds ids already.", input.string());
    if (file_size(input) == 0) refuse("{}: is empty.", input.string());
    Tokenization tokenization(input, options);
    if (!tokenization.is_stream()) {
      refuse("{}: a shard holds a stream of text, not rows that are samples of their own. Train on this file as it is.",
             input.string());
    }
    tokenization.run([&](const LabelledIds& run) {
      for (const int32_t id : run.ids) tokens.add(&id, narrow ? 2 : 4);
      count += std::ssize(run.ids);
      if (count > INT32_MAX)
        refuse("{}: a shard holds {} tokens at most. Split the input.", input.string(), format_count(INT32_MAX));
    });
  }
  tokens.flush();
  const std::array<uint32_t, llmc_header_bytes / 4> header{narrow ? llmc_magic_16 : llmc_magic_32, narrow ? 1U : 7U,
                                                           static_cast<uint32_t>(count)};
  file.file().write_at(0, std::as_bytes(std::span(header)));
  file.publish();
  return count;
}

}  // namespace shardwise
