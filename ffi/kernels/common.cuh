// Types and small helpers for every kernel. It precedes each kernel's constants and source.
#pragma once
#include "batch.cuh"

using i8 = signed char;
using u8 = unsigned char;
using i16 = short;
using u16 = unsigned short;
using u32 = unsigned;
using i64 = long long;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

template <typename A, typename B>
__host__ DEVICE constexpr auto ceil_div(A a, B b) { return (a + b - 1) / b; }

DEVICE u32 shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

template <typename T>
DEVICE T* shared_pointer(u32 address) { return static_cast<T*>(__cvta_shared_to_generic(address)); }

// The warp's index in the block, which the compiler then knows to be the same for all its lanes.
DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// Waits for THREADS threads at barrier `id`, from 1 to 15. __syncthreads is barrier 0.
template <int THREADS>
DEVICE void sync_threads(int id) { asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }

// Counts toward barrier `id` and goes on.
template <int THREADS>
DEVICE void arrive_threads(int id) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(THREADS) : "memory"); }

// Keeps the compiler from moving a value's uses across this point, or from hoisting what is computed from it.
DEVICE void pin(int& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(u32& value) { asm volatile("" : "+r"(value)::"memory"); }
DEVICE void pin(float& value) { asm volatile("" : "+f"(value)::"memory"); }
template <typename T, int COUNT>
DEVICE void pin(T (&values)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) pin(values[i]);
}

// Keeps the assembler, which `pin` does not reach, from putting arithmetic off until its operands fill the registers.
// It moves nothing across a profiler event, and the event itself has no effect.
DEVICE void finish_arithmetic() { asm volatile("pmevent 0;" ::: "memory"); }
