// A block's int8 weights (beam, pol, antenna, 2) in shared memory, as the second operand of a tensor-core product.
//
// A column's bytes are its pols, each padded with zeros to whole chunks, and 16-byte pieces of 8 columns lie side by
// side. If STREAMED, they would not fit, and two buffers take turns to hold one chunk of the pols in use.
//
// Re y needs -wi, which int8 lacks for -128. The complement ~wi = -wi - 1 always exists, and leaves Re y short by the
// sum of xi, which the kernel then adds. mma.sync has one column (wr, wi) a beam, and complements it in registers.
// wgmma has 8 columns (wr, ~wi), then the same 8 beams as (wi, wr); where no -128 occurs, it turns ~wi into -wi.
#pragma once
#include "antennas.cuh"
#include "beam_block.cuh"
#include "hopper.cuh"

constexpr int FORMS = WGMMA ? 2 : 1;
constexpr int HELD_POLS = STREAMED && WEIGHT_POLS > 1 ? JOINT : WEIGHT_POLS;
constexpr int POL_PIECES = 2 * SLICES * (STREAMED ? 1 : CHUNKS);
constexpr int COLUMN_PIECES = HELD_POLS * POL_PIECES, OCTET_BYTES = COLUMN_PIECES * 128;
constexpr int BUFFER_BYTES = FORMS * BLOCK_BEAMS / 8 * OCTET_BYTES, WEIGHT_BYTES = (STREAMED ? 2 : 1) * BUFFER_BYTES;
constexpr u32 BUFFER_PIECES = BLOCK_BEAMS * COLUMN_PIECES;
constexpr u32 THREAD_PIECES = STREAMED || BUFFER_PIECES < 8 * THREADS ? ceil_div(BUFFER_PIECES, THREADS) : 8;
static_assert(!(WGMMA && STREAMED), "beamform_int8_deep.cu streams weights to wgmma");

// Where a beam's first column has its `piece`-th 16 bytes.
DEVICE constexpr u32 weight_offset(u32 beam, u32 piece) {
  return beam / 8 * FORMS * OCTET_BYTES + piece * 128 + beam % 8 * 16;
}

template <class Function>
DEVICE uint4 each(uint4 v, Function f) {
  return {f(v.x), f(v.y), f(v.z), f(v.w)};
}

struct Weights {
  const char* source;  // At the block's first beam.
  u32 beams;           // From there on.
  char* shared;
  uint4 loaded[THREAD_PIECES];

  // The beam and the place in a buffer of the i-th piece, in an order that spreads a warp over the banks.
  static DEVICE u32 beam_of(u32 i) { return i / (8 * COLUMN_PIECES) * 8 + i % 8; }
  static DEVICE u32 offset_of(u32 i) { return weight_offset(beam_of(i), i / 8 % COLUMN_PIECES); }

  // Loads a thread's share of the pieces from `first` on of what `turn` needs. Padding is zeros.
  DEVICE void load(u32 turn, u32 first = 0) {
    const u32 first_pol = STREAMED ? turn / CHUNKS % GROUPS * JOINT % WEIGHT_POLS : 0;
    const u32 first_byte = STREAMED ? turn % CHUNKS * CHUNK_BYTES : 0;
#pragma unroll
    for (u32 n = 0, i = first + threadIdx.x; n < THREAD_PIECES; ++n, i += THREADS) {
      const u32 pol = first_pol + i / 8 % COLUMN_PIECES / POL_PIECES, byte = first_byte + i / 8 % POL_PIECES * 16;
      const char* row = source + (u64(beam_of(i)) * WEIGHT_POLS + pol) * ROW_STRIDE;
      const bool exists = i < BUFFER_PIECES && beam_of(i) < beams && byte < ROW_BYTES;
      loaded[n] = exists ? load_antennas<uint4, ROW_BYTES>(row, byte) : uint4{};
    }
  }

  // Puts them in the turn's buffer, and returns whether one has an imaginary part of -128.
  DEVICE bool store(u32 turn, u32 first = 0) const {
    u32 lowest = 0;
#pragma unroll
    for (u32 n = 0, i = first + threadIdx.x; n < THREAD_PIECES; ++n, i += THREADS) {
      if (BUFFER_PIECES % (THREAD_PIECES * THREADS) && i >= BUFFER_PIECES) continue;
      char* column = shared + turn % 2 * BUFFER_BYTES + offset_of(i);
      *(uint4*)column = !WGMMA ? loaded[n] : each(loaded[n], [&](u32 v) {
        lowest |= v & ((~v & IMAGINARY) + IMAGINARY_ONES);  // Only -128 is negative along with its negation.
        return v ^ IMAGINARY;
      });
      if (WGMMA) *(uint4*)(column + OCTET_BYTES) = each(loaded[n], swap_parts);
    }
    return lowest & 0x80008000;
  }

  // Readies the first turn, and returns whether wgmma's weights are left complemented.
  DEVICE bool start() {
    bool lowest = false;
#pragma unroll 1
    for (u32 first = 0; first < BUFFER_PIECES; first += THREAD_PIECES * THREADS) {
      load(0, first);
      lowest |= store(0, first);
    }
    // The vote tells the compiler that all lanes agree.
    const bool complemented = WGMMA && __any_sync(~0u, __syncthreads_or(lowest));
    if (WGMMA && !complemented)
      for (u32 i = threadIdx.x; i < BUFFER_PIECES; i += THREADS) {
        uint4& w = *(uint4*)(shared + offset_of(i));
        w = each(w, [](u32 v) { return ((v & IMAGINARY) + IMAGINARY_ONES) & IMAGINARY | v & ~IMAGINARY; });
      }
    if constexpr (WGMMA) fence_async_proxy();
    if (STREAMED) load(1);
    else __syncthreads();
    return complemented;
  }

  // While `turn` is multiplied, streams the next turn's weights to the other buffer. A barrier must follow.
  DEVICE void advance(u32 turn) {
    store(turn + 1);
    load(turn + 2);
  }

  // The address of a turn's chunk of the first of its JOINT pols. The next pol, if there is one, is POL_PIECES on.
  DEVICE u32 address(u32 turn, u32 group, u32 chunk) const {
    const u32 piece = group * JOINT % WEIGHT_POLS * POL_PIECES + chunk * 2 * SLICES;
    return shared_address(shared) + (STREAMED ? turn % 2 * BUFFER_BYTES : weight_offset(0, piece));
  }
};
