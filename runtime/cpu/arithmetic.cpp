#include "runtime/cpu/arithmetic.h"

#include <oneapi/dnnl/dnnl.hpp>

namespace shardwise {

Arithmetic InstructionSet::arithmetic(DType type, bool tf32) const {
  if (type == DType::bf16 && bf16_matmul) {
    if (!amx && !slow_bf16) return Arithmetic::bf16;
    if (amx || !tf32) return Arithmetic::library;
  }
  if (!tf32) return Arithmetic::fp32;
  return vnni ? Arithmetic::int16_vnni : Arithmetic::int16;
}

std::string InstructionSet::name() const {
  const std::string vectors = avx512 ? "AVX-512" : "AVX2";
  if (amx) return vectors + " with AMX";
  return bf16_matmul ? vectors + " with bf16" : vectors;
}

InstructionSet instruction_set() {
  using dnnl::cpu_isa;
  const auto has = [effective = static_cast<unsigned>(dnnl::get_effective_cpu_isa())](cpu_isa wanted) {
    return (effective & static_cast<unsigned>(wanted)) == static_cast<unsigned>(wanted);
  };
  const bool avx512 = has(cpu_isa::avx512_core);
  return {.avx512 = avx512,
          .vnni = has(avx512 ? cpu_isa::avx512_core_vnni : cpu_isa::avx2_vnni),
          .bf16_matmul = has(cpu_isa::avx512_core_bf16),
          .amx = has(cpu_isa::avx512_core_amx),
          .slow_bf16 = !__builtin_cpu_is("amd")};
}

}  // namespace shardwise
