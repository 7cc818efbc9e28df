// The instructions that a warp carries out together, as PTX defines them.
#pragma once

#include <cstdint>

namespace shardwise::emulator {

uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance);
unsigned ballot(unsigned mask, bool vote);
// ldmatrix.m8n8.x4
void load_matrices(uint32_t (&to)[4], const void* row, bool transposed);
// mma.m16n8k16.row.col.f32, or on sm_75 two of m16n8k8
void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool fp16);

}  // namespace shardwise::emulator
