// The terms of an approximate product's operands, and how those of the weights are laid out for the tensor cores.
//
// A term of a float is a span of its significand's bits, as bfloat16. The terms of a table's code are int8 factors,
// looked up four to a word. A step is 16 elements of K and takes PRODUCTS tensor-core instructions: for a table, two
// for each word, and one for a last word that holds only two factors. A step's weights are
//   [product][column / 8][half of K][column % 8][16 bytes]
// with K and the columns permuted, so that a thread multiplies four neighbours in K and sums four neighbouring columns.
#pragma once
#include "approx.cuh"
#include "approx_spans.cuh"

constexpr bool IS_TABLE = CODES > 0;
constexpr int DEPTH = TAPS * CHANNELS, PRODUCT_BYTES = 32 * TILE_COLUMNS, STEP_BYTES = PRODUCTS * PRODUCT_BYTES;
constexpr int WEIGHT_PITCH = GROUPS * WEIGHT_COLUMNS, GROUP_TILES = ceil_div(COLUMNS, TILE_COLUMNS);
constexpr int FACTOR_WORDS = ceil_div(PRODUCTS, 2) * CODES;  // Of one operand: [word][code]. The last code's are zero.

// A strip is a tile's columns, for all of K. A launch takes STRIPS of them, from the one that `start` names.
DEVICE u32 first_strip(const u32* start) { return STRIPS < GROUPS * GROUP_TILES ? __ldg(start) : 0; }

// Four factors for product `p` of a table. `factors` has a word every STRIDE, and `code(i)` picks one of two codes.
template <int STRIDE, typename Code>
DEVICE u32 four_factors(const u32* factors, int p, Code code) {
  auto word = [&](int i) { return factors[(p / 2 * CODES + code(i)) * STRIDE]; };
  return PRODUCTS % 2 && p == PRODUCTS - 1 ? __byte_perm(word(0), word(1), 0x5410) : word(p % 2);
}

// Makes one of the 2 TILE_COLUMNS parts of a step's weights: 16 bytes of each product.
// The step starts at `first_k`, `weight(k, column)` reads from it, and `factors` has a word every STRIDE.
template <int STRIDE, typename Read>
DEVICE void expand_part(u8* step, u32 part, u32 first_k, Read weight, const u32* factors) {
  const int half = part / 8 % 2, column = column_at(part / 16 * 8 + part % 8);
  u32 values[4][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const int k = i / 2 * 4 + (IS_TABLE ? i % 2 * 2 + half : 2 * half + i % 2);
    const bool is_padding =
        first_k + k >= DEPTH || (TRUE_CHANNELS < CHANNELS && (first_k + k) % CHANNELS >= TRUE_CHANNELS);
    values[i / 2][i % 2] = IS_TABLE && is_padding ? u32(CODES - 1) : bits_of(weight(k, column));
  }
#pragma unroll
  for (int p = 0; p < PRODUCTS; ++p) {
    auto word = [&](int q) {
      if constexpr (IS_TABLE) {
        return four_factors<STRIDE>(factors, p, [&](int i) { return values[q][i]; });
      } else {
        constexpr int FIRST[] = WEIGHT_FIRST_BITS, LAST[] = WEIGHT_LAST_BITS;
        return span_pair(values[q][0], values[q][1], FIRST[p], LAST[p]);
      }
    };
    reinterpret_cast<uint4*>(step + p * PRODUCT_BYTES)[part] = make_uint4(word(0), word(1), word(2), word(3));
  }
}
