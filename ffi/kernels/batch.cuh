// The batch of one launch. The launcher fills it from the buffers' run-time dimensions, which differ from the traced
// ones when XLA partitions the call. Host and device code both include this file.
#pragma once

#ifdef __CUDACC__
#define HOST_AND_DEVICE __host__ __device__ __forceinline__
#else
#define HOST_AND_DEVICE inline
#endif

struct Batch {
  static constexpr int MAX_RANK = 8, MAX_OPERANDS = 12;

  unsigned count;                            // Items in each result.
  unsigned rank;                             // Axes left after merging those that broadcast alike.
  unsigned size[MAX_RANK];                   // Innermost first.
  unsigned stride[MAX_OPERANDS][MAX_RANK];   // In items; 0 where an operand is shared.

  // The item of `operand` that goes with item `n` of the results.
  HOST_AND_DEVICE unsigned long long item(int operand, unsigned n) const {
    unsigned index = 0, axis = 0;
#ifdef __CUDACC__
#pragma unroll 1
#endif
    for (; axis + 1 < rank; ++axis) {
      index += n % size[axis] * stride[operand][axis];
      n /= size[axis];
    }
    return index + n * stride[operand][axis];
  }
};
