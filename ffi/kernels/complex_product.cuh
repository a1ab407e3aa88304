// Complex matrix products with float32 accuracy on bfloat16 tensor cores, for operands of int8 or float32 pairs.
//
// A float32 is the sum of three bfloat16 pieces, and an int8 is one, so no value needs scaling. Pieces i and j are
// multiplied where i + j < PIECES. Tensor cores round their running sum toward zero, so the smallest products go first,
// and antennas are summed in CHUNKS of 8 STEPS, which the caller adds up in ordinary float32.
//
// `Rows` go from global memory straight to registers, 16 to a warp. `Columns` wait in shared memory, each as the two
// real columns (re, -im) and (im, re). So with g = lane / 4 and q = lane % 4, the float2 number 2 j + h of a thread's
// result is the complex product of row g + 8 h and column 4 j + q.
//
// Constants: ANTENNAS, CHUNKS, STEPS, PIECES, THREADS, WGMMA, and RUN, the pairs of antennas in one load of a row.
#pragma once
#include "hopper.cuh"

template <typename Complex>
constexpr int PIECES_OF = sizeof(Complex) == 2 ? 1 : PIECES;

// The first of the two antennas that lanes with this q hold in `step`, counted over all chunks.
DEVICE int antenna_at(int step, int q) { return (step / RUN * 4 + q) * 2 * RUN + step % RUN * 2; }

DEVICE u32 round_to_bf16(float2 value) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value.y), "f"(value.x));
  return pair;
}

DEVICE u32 add_bf16(u32 a, u32 b) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(0x3F803F80), "r"(b));
  return a;
}

// (value & mask) | bits in one instruction, which the compiler does not find for two constants.
DEVICE u32 mask_and_set(u32 value, u32 mask, u32 bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

// Takes the leading bfloat16 piece off both parts of `value`.
DEVICE u32 take_piece(float2& value) {
  const u32 piece = round_to_bf16(value);
  value.x -= __uint_as_float(piece << 16), value.y -= __uint_as_float(piece & 0xFFFF0000);
  return piece;
}

// Two neighbouring antennas as loaded. `take(e)` gives the next piece of antenna e.
template <typename Complex>
struct Pair;

template <>
struct Pair<float2> {
  float2 value[2];

  template <int COUNT>
  static DEVICE void load(Pair* to, const float2* from, int available) {
    static_assert(COUNT == 1);
    if constexpr (ANTENNAS % 2 == 0) {
      const float4 both = available > 0 ? __ldg((const float4*)from) : float4{};
      *to = {{{both.x, both.y}, {both.z, both.w}}};
    } else {
      *to = {{available > 0 ? __ldg(from) : float2{}, available > 1 ? __ldg(from + 1) : float2{}}};
    }
  }

  DEVICE u32 take(int e) { return take_piece(value[e]); }
};

template <>
struct Pair<char2> {
  u32 bytes;

  template <int COUNT>
  static DEVICE void load(Pair* to, const char2* from, int available) {
    if constexpr (COUNT == 4) {
      const uint4 words = available > 0 ? __ldg((const uint4*)from) : uint4{};
      to[0] = {words.x}, to[1] = {words.y}, to[2] = {words.z}, to[3] = {words.w};
    } else if constexpr (COUNT == 2) {
      const uint2 words = available > 0 ? __ldg((const uint2*)from) : uint2{};
      to[0] = {words.x}, to[1] = {words.y};
    } else if constexpr (ANTENNAS % 2 == 0) {
      *to = {available > 0 ? __ldg((const u32*)from) : 0};
    } else {
      const u16* halves = (const u16*)from;
      *to = {__byte_perm(available > 0 ? __ldg(halves) : 0, available > 1 ? __ldg(halves + 1) : 0, 0x5410)};
    }
  }

  // An int8 is 128 plus its low seven bits, less 128 or 256 by its sign bit. Both are exact in bfloat16.
  DEVICE u32 take(int e) const {
    const u32 spread = __byte_perm(bytes, 0, e ? 0x4342 : 0x4140);
    return add_bf16(mask_and_set(spread, 0x007F007F, 0x43004300), mask_and_set(spread, 0x00800080, 0xC300C300));
  }
};

// Loads COUNT pairs of `row` from antenna `first + offset` on; a constant offset costs no address arithmetic.
// Antennas past the last, and rows that are not `valid`, are zeros.
template <int COUNT, typename Complex>
DEVICE void load_pairs(Pair<Complex>* to, const Complex* row, int first, int offset, bool valid) {
  const int available = ANTENNAS == 8 * STEPS * CHUNKS ? 2 : ANTENNAS - first - offset;
  Pair<Complex>::template load<COUNT>(to, row + first + offset, valid ? available : 0);
}

// One chunk of a thread's rows g and g + 8.
template <typename Complex>
struct Rows {
  using Pieces = u32[PIECES_OF<Complex>][STEPS][4];
  Pair<Complex> pairs[2][STEPS];

  DEVICE void load(int h, const Complex* row, int chunk, bool valid) {
    const int first = 8 * STEPS * chunk + antenna_at(0, threadIdx.x % 4);
#pragma unroll
    for (int step = 0; step < STEPS; step += RUN)
      load_pairs<RUN>(pairs[h] + step, row, first, antenna_at(step, 0), valid);
  }

  DEVICE void split(Pieces& a) {
#pragma unroll
    for (int step = 0; step < STEPS; ++step)
#pragma unroll
      for (int r = 0; r < 4; ++r)
#pragma unroll
        for (int i = 0; i < PIECES_OF<Complex>; ++i) a[i][step][r] = pairs[r % 2][step].take(r / 2);
  }
};

// One chunk of COUNT columns in shared memory, as (piece, step, antenna of the pair, real column, q, 2) bfloat16.
// Every 128 bytes are thus an 8 x 8 matrix, which wgmma and ldmatrix read either way round with no bank conflict.
template <typename Complex, int COUNT>
struct Columns {
  static constexpr int SLAB = 32 * COUNT, PIECE = 2 * STEPS * SLAB, BYTES = PIECES_OF<Complex> * PIECE;

  // The block fills `chunks` consecutive tiles, from chunk `first` on. `source(column, valid)` finds a column.
  template <int chunks, typename Source>
  static DEVICE void fill(char* tiles, int first, Source source) {
    constexpr int ALL_STEPS = chunks * STEPS, TASKS = COUNT * ALL_STEPS;
#pragma unroll 2
    for (int round = 0; round < ceil_div(TASKS, THREADS); ++round) {
      const u32 task = round * THREADS + threadIdx.x;
      if (TASKS % THREADS && task >= TASKS) break;
      const u32 column = task / (4 * ALL_STEPS) * 4 + task % 4, step = task / 4 % ALL_STEPS;
      bool valid;
      const Complex* from = source(column, valid);
      const int antenna = 8 * STEPS * first + antenna_at(step, 0);
      Pair<Complex> pairs[4];
#pragma unroll
      for (int q = 0; q < 4; ++q) load_pairs<1>(pairs + q, from, antenna, antenna_at(0, q), valid);
      // Half of the lanes store a pair of real columns in reverse order, so that the two halves use different banks.
      const u32 reverse = task / 4 % 2, select[2] = {reverse ? 0x1032u : 0x7654u, reverse ? 0x7654u : 0x1032u};
      char* to = tiles + step / STEPS * BYTES + step % STEPS * 2 * SLAB + 32 * column;
#pragma unroll
      for (int e = 0; e < 2; ++e)
#pragma unroll
        for (int i = 0; i < PIECES_OF<Complex>; ++i) {
          u32 both[2][4];
#pragma unroll
          for (int q = 0; q < 4; ++q) {
            const u32 piece = pairs[q].take(e), conjugate = piece ^ 0x80000000;
            both[0][q] = __byte_perm(piece, conjugate, select[0]);
            both[1][q] = __byte_perm(piece, conjugate, select[1]);
          }
#pragma unroll
          for (int n = 0; n < 2; ++n) {
            const uint4 words = {both[n][0], both[n][1], both[n][2], both[n][3]};
            *(uint4*)(to + 16 * (n ^ reverse) + i * PIECE + e * SLAB) = words;
          }
        }
    }
  }

  // Starts d = a times the tile, summed over antennas. If TRANSPOSED it is a times the tile's conjugate, summed over
  // columns, and float2 number 2 j + h of d belongs to antenna_at(j / 2, q) + j % 2. `finish(d)` must follow.
  template <bool TRANSPOSED = false, int SUMS, int A_PIECES, int DEPTH>
  static DEVICE void multiply(float (&d)[SUMS], u32 (&a)[A_PIECES][DEPTH][4], u32 tile) {
    constexpr int ALONG_K = TRANSPOSED ? 128 : SLAB, ALONG_N = TRANSPOSED ? SLAB : 128;
    // wgmma does not read these, but ptxas drops whole products whose accumulators start undefined.
#pragma unroll
    for (int r = 0; r < SUMS; ++r) d[r] = 0;
    if constexpr (WGMMA) {
      pin(tile);  // Hoisted descriptors would spill.
      const u64 first = plain_descriptor(tile, ALONG_K, ALONG_N);
      bool started = false;
      wgmma_fence();
#pragma unroll
      for (int order = PIECES - 1; order >= 0; --order)
#pragma unroll
        for (int i = 0; i < A_PIECES; ++i)
#pragma unroll
          for (int k = 0; k < DEPTH; ++k) {
            const int j = order - i;
            if (j < 0 || j >= PIECES_OF<Complex>) continue;
            const u64 b = first + (j * PIECE + 2 * k * ALONG_K) / 16;
            if constexpr (TRANSPOSED) wgmma_transposed<true>(d, a[i][k], b, started);
            else wgmma_straight(d, a[i][k], b, started);
            started = true;
          }
      wgmma_commit();
    } else {
      const u32 lane = threadIdx.x % 32, mine = tile + lane % 8 * 16 + lane / 8 % 2 * ALONG_K + lane / 16 * ALONG_N;
#pragma unroll
      for (int leading = 0; leading < 2; ++leading)
#pragma unroll
        for (int j = (leading ? 1 : PIECES_OF<Complex>) - 1; j >= 0; --j) {
          const int least = !leading && j == 0, most = leading ? 0 : min(A_PIECES, PIECES - j) - 1;
          if (least > most) continue;
#pragma unroll
          for (int k = 0; k < DEPTH; ++k)
#pragma unroll
            for (int n = 0; n < SUMS / 4; n += 2) {
              u32 b[4];
              const u32 address = mine + j * PIECE + 2 * k * ALONG_K + n * ALONG_N;
              TRANSPOSED ? load_matrices_transposed(b, address) : load_matrices(b, address);
#pragma unroll
              for (int i = A_PIECES - 1; i >= 0; --i) {
                if (i < least || i > most) continue;
                mma_bf16((float(&)[4])d[4 * n], a[i][k], b[0], b[1]);
                mma_bf16((float(&)[4])d[4 * n + 4], a[i][k], b[2], b[3]);
              }
            }
        }
    }
  }
};

// Waits for the product that `multiply` started.
template <int SUMS>
DEVICE void finish(float (&d)[SUMS]) {
  if constexpr (WGMMA) wgmma_wait<0>(), pin(d);
}

template <int SUMS>
DEVICE void add_to(float (&total)[SUMS], const float (&d)[SUMS]) {
#pragma unroll
  for (int r = 0; r < SUMS; ++r) total[r] += d[r];
}

// Waits until all threads have filled their part of the columns, and are done with earlier ones.
DEVICE void sync_columns() {
  if constexpr (WGMMA) fence_async_proxy();
  __syncthreads();
}
