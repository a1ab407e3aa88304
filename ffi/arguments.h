// What a launch needs to know of its buffers. No CUDA in here, so that a CPU handler can test it.
#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <vector>

#include "kernels/batch.cuh"
#include "xla/ffi/api/ffi.h"

namespace jaxdsp {
namespace ffi = xla::ffi;

struct Buffer {
  void* data;
  uint64_t bytes, items;
};

struct Arguments {
  std::vector<Buffer> buffers;  // Operands, then results.
  size_t operands = 0;
  Batch batch = {};
};

// The first `batch_rank` axes of every buffer are batch axes. An operand's have the results' size, or 1.
inline ffi::Error ReadArguments(ffi::RemainingArgs operands, ffi::RemainingRets results, int64_t batch_rank,
                                Arguments& arguments) {
  if (operands.size() > Batch::MAX_OPERANDS) return ffi::Error::InvalidArgument("jaxdsp: too many operands");
  std::vector<ffi::AnyBuffer> all;
  for (size_t i = 0; i < operands.size(); ++i) all.push_back(*operands.get<ffi::AnyBuffer>(i));
  for (size_t i = 0; i < results.size(); ++i) all.push_back(**results.get<ffi::AnyBuffer>(i));
  for (const ffi::AnyBuffer& buffer : all) arguments.buffers.push_back({buffer.untyped_data(), buffer.size_bytes(), 1});
  arguments.operands = operands.size();

  Batch& batch = arguments.batch;
  unsigned last_shared = ~0u;
  for (int64_t axis = batch_rank - 1; axis >= 0; --axis) {
    const int64_t size = all.back().dimensions()[axis];
    unsigned shared = 0;
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].dimensions()[axis] == size) continue;
      if (all[i].dimensions()[axis] != 1 || i >= operands.size())
        return ffi::Error::InvalidArgument("jaxdsp: the buffers' batch axes do not broadcast");
      shared |= 1u << i;
    }
    if (size == 1) continue;
    if (shared != last_shared) {
      if (batch.rank == Batch::MAX_RANK)
        return ffi::Error::InvalidArgument("jaxdsp: more than 8 batch axes that broadcast in different ways");
      for (size_t i = 0; i < operands.size(); ++i)
        batch.stride[i][batch.rank] = shared >> i & 1 ? 0 : arguments.buffers[i].items;
      batch.size[batch.rank++] = 1;
      last_shared = shared;
    }
    batch.size[batch.rank - 1] *= size;
    for (size_t i = 0; i < all.size(); ++i) arguments.buffers[i].items *= all[i].dimensions()[axis];
  }
  if (arguments.buffers.back().items > std::numeric_limits<int32_t>::max())
    return ffi::Error::InvalidArgument("jaxdsp: a batch holds at most 2^31 - 1 items");
  batch.count = arguments.buffers.back().items;
  return ffi::Error::Success();
}

// The attribute `launch`, as _launch.py writes it.
struct Launch {
  int64_t batch_rank, blocks, items_per_block, max_blocks, threads, shared_bytes;
  int64_t fill;  // The byte that results hold when the kernel starts, or -1 for whatever was there.

  uint64_t Grid(const Batch& batch) const {
    const uint64_t all = blocks * ((batch.count + items_per_block - 1) / items_per_block);
    return max_blocks ? std::min<uint64_t>(all, max_blocks) : all;
  }
};

// One row of the attribute `maps`: a view of one item of a buffer, innermost axis first.
struct View {
  int64_t buffer, element_bytes, swizzle_bytes, rank, shape[4], stride_bytes[4], box[4], step[4];
};

}  // namespace jaxdsp
