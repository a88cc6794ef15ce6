// Settings of the running process that the kernels follow.
#pragma once

namespace pointattn {

// The instruction sets that kernels are compiled for. The CPU ones ascend.
enum class Target { portable, avx2, avx512, cuda };

// The CPU library's shared code is given a bit for each that it holds.
#ifndef POINTATTN_CPU_TARGETS
#define POINTATTN_CPU_TARGETS 0
#endif

template <Target target>
static constexpr bool kIsBuilt = POINTATTN_CPU_TARGETS >> static_cast<int>(target) & 1;

const char* name_of(Target target);

// The best of those that this CPU runs, up to the one that TORCH_POINTATTN_CPU names.
Target cpu_target();

// torch.are_deterministic_algorithms_enabled()
bool deterministic_algorithms();

// Whether TORCH_POINTATTN_CHECK asks for CUDA indices to be checked on the host.
bool host_checks_requested();

// A function of a PyTorch library that is already loaded, or null.
void* find_torch_symbol(const char* library, const char* name);

}  // namespace pointattn
