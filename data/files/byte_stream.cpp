#include "data/files/byte_stream.h"

#include <zlib.h>
#include <zstd.h>

#include <algorithm>
#include <new>

#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr int64_t piece_bytes = 1 << 18;

bool names_compression(const std::string& extension) {
  return extension == ".gz" || extension == ".zst" || extension == ".zstd";
}

class PlainBytes final : public ByteStream {
 public:
  explicit PlainBytes(SteadyFile file) : file_(std::move(file)) {}

  std::string next() override {
    std::string piece = file_.read(offset_, piece_bytes);
    offset_ += std::ssize(piece);
    return piece;
  }
  double progress() const override {
    return static_cast<double>(offset_) / static_cast<double>(std::max<int64_t>(1, file_.size()));
  }

 private:
  SteadyFile file_;
  int64_t offset_ = 0;
};

// A file may hold several compressed parts, one after another, as `cat` leaves them.
class DecompressedBytes : public ByteStream {
 public:
  DecompressedBytes(const SteadyFile& file, const char* format) : source_(file), path_(file.path()), format_(format) {}

  std::string next() final {
    std::string out(piece_bytes, '\0');
    for (;;) {
      if (unread_.empty()) unread_ = input_ = source_.next();
      if (unread_.empty() && !within_part_) return "";
      const bool is_last_call = unread_.empty();  // for what the library still holds
      const Advance advance = decompress(unread_, out);
      unread_.remove_prefix(advance.read);
      within_part_ = !advance.ends_part;
      if (advance.written > 0) return out.erase(advance.written);
      if (is_last_call && within_part_)
        refuse("{}: ends in the middle of its {} data. Was it copied in full?", path_.string(), format_);
    }
  }
  double progress() const final { return source_.progress(); }

 protected:
  struct Advance {
    size_t read, written;
    bool ends_part;
  };

  [[noreturn]] void refuse_as_damaged(const char* reason) const {
    refuse("{}: its {} data is damaged: {}.", path_.string(), format_,
           reason != nullptr ? reason : "it cannot be read");
  }

 private:
  virtual Advance decompress(std::string_view in, std::string& out) = 0;

  PlainBytes source_;
  Path path_;
  const char* format_;
  std::string input_;
  std::string_view unread_;
  bool within_part_ = false;
};

class GzipBytes final : public DecompressedBytes {
 public:
  explicit GzipBytes(const SteadyFile& file) : DecompressedBytes(file, "gzip") {
    constexpr int with_gzip_header = 16;
    if (inflateInit2(&stream_, with_gzip_header + MAX_WBITS) != Z_OK) throw std::bad_alloc();
  }
  GzipBytes(const GzipBytes&) = delete;
  GzipBytes& operator=(const GzipBytes&) = delete;
  ~GzipBytes() override { inflateEnd(&stream_); }

 private:
  Advance decompress(std::string_view in, std::string& out) override {
    stream_.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(in.data()));  // zlib only reads it
    stream_.avail_in = in.size();
    stream_.next_out = reinterpret_cast<Bytef*>(out.data());
    stream_.avail_out = out.size();
    const int status = inflate(&stream_, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END && status != Z_BUF_ERROR) refuse_as_damaged(stream_.msg);
    const Advance advance{in.size() - stream_.avail_in, out.size() - stream_.avail_out, status == Z_STREAM_END};
    if (advance.ends_part) inflateReset(&stream_);
    return advance;
  }

  z_stream stream_{};
};

class ZstdBytes final : public DecompressedBytes {
 public:
  explicit ZstdBytes(const SteadyFile& file) : DecompressedBytes(file, "zstd") {
    if (!context_) throw std::bad_alloc();
    ZSTD_DCtx_setParameter(context_.get(), ZSTD_d_windowLogMax, 31);  // large corpora are packed with --long=31
  }

 private:
  Advance decompress(std::string_view in, std::string& out) override {
    ZSTD_inBuffer from{in.data(), in.size(), 0};
    ZSTD_outBuffer to{out.data(), out.size(), 0};
    const size_t status = ZSTD_decompressStream(context_.get(), &to, &from);
    if (ZSTD_isError(status) != 0) refuse_as_damaged(ZSTD_getErrorName(status));
    return {from.pos, to.pos, status == 0};
  }

  std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context_{ZSTD_createDCtx(), ZSTD_freeDCtx};
};

}  // namespace

std::unique_ptr<ByteStream> open_bytes(const SteadyFile& file) {
  const std::string start = file.read(0, 4);
  if (start.starts_with("\x1f\x8b")) return std::make_unique<GzipBytes>(file);
  // pzstd starts with a frame that readers skip.
  if (start == "\x28\xb5\x2f\xfd" || start == "\x50\x2a\x4d\x18") return std::make_unique<ZstdBytes>(file);
  if (names_compression(lowercase_extension(file.path())))
    refuse("{}: is neither gzip nor zstd, in spite of its name. It is damaged, or has been unpacked.",
           file.path().string());
  return std::make_unique<PlainBytes>(file);
}

std::string content_extension(const Path& path) {
  return lowercase_extension(names_compression(lowercase_extension(path)) ? path.stem() : path);
}

}  // namespace shardwise
