// How the tensor-core kernels turn counts into results.
//
// With `both` the count of ones that a row and a column share, their sum is
//   4 both - 2 ones(row) + offset(column),  where  offset = bits - 2 ones(column),  less the threshold if PACKED.
//
// Stores that cover part of a 32-byte sector are several times slower than whole ones. So packed results, and rows that
// do not start on a sector, pass through shared memory.
#pragma once
#include "binary.cuh"
#include "tiles.cuh"

constexpr int OFFSETS = ceil_div(COLUMNS, 32) * 32;  // Offsets are padded to whole patches.
constexpr bool MISALIGNED = !PACKED && COLUMNS % 8 != 0;
constexpr int SCRATCH_STRIDE = 44, SCRATCH_WORDS = MISALIGNED ? 16 * SCRATCH_STRIDE : 0;  // For each warp.

// A warp computes a patch of 16 x 32 results as four products of 8 columns, and column n of product j stands for this
// column of the patch. Lane 4g + q then holds, of rows g and g + 8, four columns from `patch_column(0, 2q + side)` for
// each of two sides. The sides are neighbours, unless they go straight to global memory, where lanes must be.
constexpr bool STRAIGHT = !PACKED && !MISALIGNED;
DEVICE int patch_column(int j, int n) { return (STRAIGHT ? n % 2 * 16 + n / 2 * 4 : 4 * n) + j; }

// What one of a lane's two rows adds to its counts.
struct RowTerms {
  int ones;
  const int* offsets;
};

struct Patch {
  int sums[2][2][4];  // Row g or g + 8, side, column.

  // `both(j, r)` is register r of product j.
  template <typename Counts>
  DEVICE Patch(int first_column, const RowTerms (&terms)[2], Counts both) {
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int side = 0; side < 2; ++side) {
        const int4 four = *reinterpret_cast<const int4*>(terms[half].offsets + first_column + column(side));
        const int offsets[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
        for (int j = 0; j < 4; ++j)
          sums[half][side][j] = 4 * both(j, 2 * half + side) + offsets[j] - 2 * terms[half].ones;
      }
  }

  static DEVICE int row(int half) { return threadIdx.x % 32 / 4 + 8 * half; }
  static DEVICE int column(int side) { return patch_column(0, threadIdx.x % 4 * 2 + side); }

  DEVICE uint4 encoded(int half, int side) const {
    const int(&four)[4] = sums[half][side];
    return make_uint4(encode(four[0]), encode(four[1]), encode(four[2]), encode(four[3]));
  }

  // Puts each row's word in shared memory, for `store_words`.
  DEVICE void pack(u32* words, int stride) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      u32 below = 0;
#pragma unroll
      for (int i = 7; i >= 0; --i) below = __funnelshift_l(sums[half][i / 4][i % 4], below, 1);
      reinterpret_cast<u8*>(words + row(half) * stride)[threadIdx.x % 4] = ~below;
    }
  }

  // Writes the sums. A warp writes a strip of patches from left to right, and says which are its first and last.
  DEVICE void store(u32* out, int first_row, int first_column, u32* scratch, bool first, bool last) const {
    out += i64(first_row) * COLUMNS + first_column;
#pragma unroll
    for (int half = 0; half < 2; ++half)
#pragma unroll
      for (int side = 0; side < 2; ++side)
        if constexpr (MISALIGNED)
          *reinterpret_cast<uint4*>(scratch + row(half) * SCRATCH_STRIDE + 8 + column(side)) = encoded(half, side);
        else if ((ROWS % 256 == 0 || first_row + row(half) < ROWS) &&
                 (COLUMNS % 32 == 0 || first_column + column(side) < COLUMNS))
          __stcs(reinterpret_cast<uint4*>(out + i64(row(half)) * COLUMNS + column(side)), encoded(half, side));
    if constexpr (MISALIGNED) {
      // Each row's stores move left to the start of a sector. So they take up to 7 sums from the patch before, and
      // leave as many for the next. Eight lanes store a row, 16 bytes each.
      const int lane = threadIdx.x % 32, end = COLUMNS - first_column, rows = ROWS - first_row;
      auto shift_of = [&](int r) { return int(reinterpret_cast<u64>(out) / 4 + u32(r) * COLUMNS) & 7; };
      __syncwarp();
#pragma unroll
      for (int i = 0; i < 16; i += 4) {
        const int r = lane / 8 + i, c = lane % 8 * 4 - shift_of(r);
        const u32* from = scratch + r * SCRATCH_STRIDE + 8 + c;
        const uint4 four = make_uint4(from[0], from[1], from[2], from[3]);
        if (r < rows && (!first || c >= 0) && c + 4 <= end)
          __stcs(reinterpret_cast<uint4*>(out + i64(r) * COLUMNS + c), four);
      }
      // The ends of a strip are written a sum at a time.
      if (first) {
#pragma unroll
        for (int i = 0; i < 16; i += 8)
          if (const int r = lane / 4 + i, c = lane % 4; r < rows && c < min(-shift_of(r) & 3, end))
            out[i64(r) * COLUMNS + c] = scratch[r * SCRATCH_STRIDE + 8 + c];
      }
      if (last || end <= 32) {
#pragma unroll 1
        for (int r = lane / 8; r < min(16, rows); r += 4) {
          const int stop = min(end, 32), shift = shift_of(r), c = min((stop + shift) & ~3, 32) - shift + lane % 8;
          if ((!first || c >= 0) && c < stop) out[i64(r) * COLUMNS + c] = scratch[r * SCRATCH_STRIDE + 8 + c];
        }
      }
      __syncwarp();
      if (lane % 4 == 3)
#pragma unroll
        for (int i = 0; i < 4; ++i)
          *reinterpret_cast<uint4*>(scratch + row(i / 2) * SCRATCH_STRIDE + i % 2 * 4) = encoded(i / 2, i % 2);
    }
  }
};

// THREADS threads copy a tile of packed results from shared memory.
template <int HEIGHT, int WIDTH_WORDS, int THREADS>
DEVICE void store_words(u32* out, int first_row, int first_column, const u32* words) {
#pragma unroll
  for (int first = 0; first < HEIGHT * WIDTH_WORDS; first += THREADS) {
    const int i = first + threadIdx.x % THREADS, row = first_row + i / WIDTH_WORDS;
    const int word = first_column / 32 + i % WIDTH_WORDS;
    const u32 used = COLUMNS % 32 != 0 && word == COLUMNS / 32 ? (1u << COLUMNS % 32) - 1 : ~0u;
    if (i < HEIGHT * WIDTH_WORDS && row < ROWS && word < RESULT_WORDS)
      out[i64(row) * RESULT_WORDS + word] = words[i] & used;
  }
}
