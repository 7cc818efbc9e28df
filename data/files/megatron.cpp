#include "data/files/megatron.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

struct __attribute__((packed)) Header {
  std::array<char, 9> magic;
  uint64_t version;
  uint8_t type;
  uint64_t sequences;
  uint64_t document_bounds;
};

}  // namespace

MegatronIds read_megatron_index(const Path& index, int64_t data_bytes) {
  const File file = File::open(index);
  const std::string name = index.string();
  const auto size = static_cast<uint64_t>(file.size());
  Header header{};
  if (size >= sizeof(header)) file.read_at(0, std::as_writable_bytes(std::span(&header, 1)));
  if (std::memcmp(header.magic.data(), "MMIDIDX\0", 9) != 0)
    refuse("{}: is not a Megatron index, which starts with MMIDIDX.", name);
  if (header.version != 1) refuse("{}: is a Megatron index of version {}, but only 1 is known.", name, +header.version);
  constexpr std::array<MegatronIds, 9> types{
      {{}, {1, false}, {1, true}, {2, true}, {4, true}, {8, true}, {}, {}, {2, false}}};
  const MegatronIds ids = header.type < types.size() ? types.at(header.type) : MegatronIds{};
  if (ids.width == 0) refuse("{}: has the type code {}, which is no integer type.", name, header.type);
  if (header.sequences > size || header.document_bounds > size ||
      sizeof(header) + 12 * header.sequences + 8 * header.document_bounds != size) {
    refuse("{}: does not have the size that its header gives. It is cut short, or multimodal.", name);
  }

  const auto sequences = static_cast<int64_t>(header.sequences);
  std::vector<int32_t> lengths;
  std::vector<int64_t> offsets;
  int64_t end = 0;
  for (int64_t first = 0; first < sequences; first += std::ssize(lengths)) {
    lengths.resize(std::min<int64_t>(1 << 16, sequences - first));
    offsets.resize(lengths.size());
    file.read_at(sizeof(header) + 4 * first, std::as_writable_bytes(std::span(lengths)));
    file.read_at(sizeof(header) + 4 * sequences + 8 * first, std::as_writable_bytes(std::span(offsets)));
    for (size_t at = 0; at < lengths.size() && end <= data_bytes; ++at) {
      if (offsets[at] != end || lengths[at] < 0)
        refuse("{}: sequence {} does not follow the one before it.", name, first + at);
      end += lengths[at] * ids.width;
    }
  }
  if (end != data_bytes) {
    refuse("{}: describes {} data than the {} of its .bin. Were both copied in full?", name,
           end > data_bytes ? "more" : "less", counted(data_bytes, "byte"));
  }
  return ids;
}

}  // namespace shardwise
