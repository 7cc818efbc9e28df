// A file's own names for the fields of a row, as data.columns gives them.
#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "data/notes.h"
#include "data/rows/formats.h"

namespace shardwise {

// From our name to the file's.
using Columns = std::map<std::string, std::string>;

// Our names. The first eight decide a row's format.
inline constexpr std::array<std::string_view, 18> column_names{
    "text",   "messages", "conversations", "prompt",  "completion", "instruction", "output", "input_ids", "input",
    "labels", "system",   "tools",         "history", "chosen",     "rejected",    "margin", "text_pair", "label"};

// Gives a row's fields our names. Returns the row format, if the renamed fields determine it.
std::optional<RowFormat> rename_columns(OrderedJson& row, const Columns& columns, DataNotes& notes);

// For a row of a CSV file, whose cells are all strings: parses the cells that hold lists, numbers and flags.
void read_cells(OrderedJson& row);

// The sets of names of which a table's header must have one.
std::vector<std::vector<std::string>> headers_that_suffice(const Columns& columns);

// Once all files have been read: refuses a name that none of their rows had.
void check_columns_occur(const Columns& columns, const DataNotes& notes);

// Whether it is a list of messages.
bool holds_turns(const OrderedJson& value);

}  // namespace shardwise
