// The instructions that a CPU has, and with which of them it multiplies matrices of each type.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/tensor.h"

namespace shardwise {

// Sums are in fp32 with every arithmetic.
enum class Arithmetic : uint8_t {
  fp32,
  int16,       // for `tf32`: factors are scaled and rounded to 16-bit integers
  int16_vnni,  // the same bits, in half as many instructions
  bf16,
  library,  // bf16 through oneDNN, which knows Intel's cores and their AMX
};

struct InstructionSet {
  Arithmetic arithmetic(DType type, bool tf32) const;
  // For people: "AVX-512 with bf16".
  std::string name() const;

  bool avx512 = false;
  bool vnni = false;
  bool bf16_matmul = false;
  bool amx = false;
  bool slow_bf16 = false;  // AMD's vectors multiply bf16 as fast as int16, and Intel's do not.
};

// A CPU's instructions, and whether the run allows `tf32`.
struct Multiplier {
  Arithmetic operator()(DType type) const { return instructions.arithmetic(type, tf32); }

  InstructionSet instructions;
  bool tf32 = false;
};

// What oneDNN will use. ONEDNN_MAX_CPU_ISA lowers it, for our own kernels too.
InstructionSet instruction_set();

}  // namespace shardwise
