#include "data/files/table.h"

#include "runtime/error.h"
#include "runtime/io/json.h"
#include "runtime/io/python.h"

namespace shardwise {
namespace {

constexpr PythonChild::Library csv_module{"csv", "`apt-get install python3`", "CSV and TSV files"};
constexpr PythonChild::Library pyarrow{"pyarrow", "`pip install pyarrow`", "Parquet and Arrow files"};

const char* table_script() {
  return
#include "table_script.inc"
      ;
}

// A piece of text may end within a character, and a path may hold any bytes, so both are sent behind their length.
std::string with_length(std::string_view bytes) { return fmt::format("{}\n{}", bytes.size(), bytes); }

// table.py describes the exchange.
class TableRows final : public ByteStream {
 public:
  TableRows(const Path& path, const PythonChild::Library& library, const Json& request,
            std::unique_ptr<ByteStream> text)
      : path_(path), text_(std::move(text)), request_(json_text(request)) {
    try {
      child_ = std::make_unique<PythonChild>(table_script(), library);
    } catch (const InputError& error) {
      refuse("{}: {}", path.string(), error.what());
    }
  }

  std::string next() override {
    while (child_) {
      const std::string answer =
          child_->ask(std::exchange(request_, "")).value_or("!Python ended while it read the file.");
      if (answer.starts_with('=')) return answer.substr(1);
      if (answer.starts_with('%')) {
        progress_ = std::stod(answer.substr(1));
      } else if (answer == "?") {
        request_ = with_length(text_ ? text_->next() : path_.string());
      } else if (answer == ".") {
        child_.reset();
      } else {
        refuse("{}: {}", path_.string(), answer.substr(answer.empty() ? 0 : 1));
      }
    }
    return "";
  }
  double progress() const override { return text_ ? text_->progress() : progress_; }

 private:
  Path path_;
  std::unique_ptr<ByteStream> text_;
  std::string request_;
  std::unique_ptr<PythonChild> child_;
  double progress_ = 0;
};

}  // namespace

std::optional<TableKind> table_kind(const Path& path) {
  const std::string extension = content_extension(path);
  if (extension == ".csv" || extension == ".tsv") return TableKind::csv;
  if (extension == ".parquet" || extension == ".pq") return TableKind::parquet;
  if (extension == ".arrow" || extension == ".feather") return TableKind::arrow;
  return std::nullopt;
}

std::unique_ptr<ByteStream> open_csv(const Path& path, std::unique_ptr<ByteStream> text,
                                     const std::vector<std::vector<std::string>>& headers) {
  return std::make_unique<TableRows>(path, csv_module, Json{{"kind", "csv"}, {"headers", headers}}, std::move(text));
}

std::unique_ptr<ByteStream> open_columnar(const Path& path, TableKind kind) {
  return std::make_unique<TableRows>(path, pyarrow, Json{{"kind", kind == TableKind::parquet ? "Parquet" : "Arrow"}},
                                     nullptr);
}

}  // namespace shardwise
