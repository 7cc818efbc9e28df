// Tables as JSON Lines, so that their rows are read like any others. Python's csv module and pyarrow do the parsing, in
// a child process.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "data/files/byte_stream.h"

namespace shardwise {

enum class TableKind : uint8_t { csv, parquet, arrow };

// By the file's name. CSV includes TSV.
std::optional<TableKind> table_kind(const Path& path);

// Every cell is a string, and each row is on the line where it starts in the `text`. The header is the first row that
// has all names of one of the `headers`, and it also shows which separator the file has.
std::unique_ptr<ByteStream> open_csv(const Path& path, std::unique_ptr<ByteStream> text,
                                     const std::vector<std::vector<std::string>>& headers);

// For Parquet and Arrow. Row n is on line n.
std::unique_ptr<ByteStream> open_columnar(const Path& path, TableKind kind);

}  // namespace shardwise
