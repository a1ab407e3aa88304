// Makes the terms of one operand of approx_dense.cu, in the order in which its tensor cores read them.
//
//   operand (LINES, DEPTH), or if SECOND (DEPTH, LINES);   out [tile][piece of K][term][HEIGHT lines][16 bytes]
//
// A piece is 8 floats, whose terms are bfloat16, or 16 codes, whose terms are the int8 `factors` [term][code]. What lies
// outside the operand is zero. A launch takes TILES tiles, and a thread one piece of one line. The last operand only
// keeps XLA from starting before the launch ahead is done.
#include "approx.cuh"
#include "approx_launches.cuh"
#include "approx_spans.cuh"

constexpr int PIECE = CODES ? 16 : 8, BLOCK_LINES = 32, BLOCK_PIECES = 8;
constexpr u32 ALONG = PIECES / BLOCK_PIECES, ACROSS = TILES * HEIGHT / BLOCK_LINES;
constexpr bool ALIGNED = !SECOND && DEPTH * sizeof(Element) % 16 == 0;

extern "C" __global__ __launch_bounds__(BLOCK_LINES * BLOCK_PIECES) void kernel(
    const Element* __restrict__ operand, const u32* __restrict__ factors, const int* launch, const void*, uint4* out,
    const __grid_constant__ Batch batch) {
  // Neighbouring lanes, and neighbouring blocks, read neighbouring bytes.
  const u32 item = blockIdx.x / (ALONG * ACROSS), block = blockIdx.x % (ALONG * ACROSS), thread = threadIdx.x;
  const u32 place = SECOND ? block % ACROSS * BLOCK_LINES + thread % 32
                           : block / ALONG * BLOCK_LINES + thread / 64 * 8 + thread % 8;
  const u32 piece = SECOND ? block / ACROSS * BLOCK_PIECES + thread / 32 : block % ALONG * BLOCK_PIECES + thread / 8 % 8;
  const u32 line = first_tile(launch, SECOND) * HEIGHT + (SECOND ? column_at(place) : place);
  const u32 k = (first_piece(launch) + piece) * PIECE;
  const int count = line < LINES ? int(DEPTH - k) : 0;
  operand += batch.item(0, item) * LINES * DEPTH + (SECOND ? u64(k) * LINES + line : u64(line) * DEPTH + k);
  out += ((u64(item) * TILES + place / HEIGHT) * PIECES + piece) * TERMS * HEIGHT + place % HEIGHT;

  u32 values[PIECE];
  if constexpr (ALIGNED) {
    constexpr int EACH = 16 / sizeof(Element);
#pragma unroll
    for (int first = 0; first < PIECE; first += EACH) {
      const Words<4> words = first < count ? *reinterpret_cast<const Words<4>*>(operand + first) : Words<4>{};
#pragma unroll
      for (int i = 0; i < EACH; ++i) values[first + i] = CODES ? code_at<Element>(words.at, i) : words.at[i % 4];
    }
  } else {
#pragma unroll
    for (int i = 0; i < PIECE; ++i) values[i] = i < count ? bits_of(operand[i * i64(SECOND ? LINES : 1)]) : 0;
  }

  __shared__ u32 table[CODES ? TERMS * CODES / 4 : 1];
  if constexpr (CODES > 0) {
    for (int i = thread; i < TERMS * CODES / 4; i += blockDim.x) table[i] = factors[i];
    __syncthreads();
  }
#pragma unroll
  for (int term = 0; term < TERMS; ++term) {
    auto word = [&](int q) {
      if constexpr (CODES > 0) {
        auto factor = [&](int i) -> u32 {
          return i < count ? reinterpret_cast<const u8*>(table)[term * CODES + values[i]] : 0;
        };
        return factor(4 * q) | factor(4 * q + 1) << 8 | factor(4 * q + 2) << 16 | factor(4 * q + 3) << 24;
      } else {
        constexpr int FIRST[] = FIRST_BITS, LAST[] = LAST_BITS;
        return span_pair(values[2 * q], values[2 * q + 1], FIRST[term], LAST[term]);
      }
    };
    out[term * HEIGHT] = make_uint4(word(0), word(1), word(2), word(3));
  }
}
