// A matmul through a table of any rank, as sums of table rows.
//
// For each k, a block builds slice[a][n] = table[a, b[k, n]] for its 32 columns in shared memory. Every output row then
// adds the slice's row a[m, k], eight products to a 16-byte load, so one slice serves up to 1,024 rows.
//
//   table    (b, a), unsigned 16-bit, small enough to stay in the L1 cache
//   a        (ROWS, DEPTH) codes;   b   (DEPTH, COLUMNS) codes, padded with zeros to whole runs and tiles
//   slices   [a][buffer][k % 2][32 columns], with the 16-byte chunks of a row XORed by bits 4 and 5 of a
//   out      (split of K, ROWS, COLUMNS). BASE, added once, undoes the table's offset and the padding of K
//
// Neighbouring rows take the two values of k in opposite orders, so they never meet in a bank. A negative product of
// two-byte codes is added as its complement, 65535 - |product|, and the caller takes the 65535s off.
#include "approx.cuh"

constexpr int THREADS = 256, TILE_ROWS = THREADS / 4 * THREAD_ROWS, COLUMN_TILES = ceil_div(COLUMNS, 32);
constexpr int PER_WORD = 4 / sizeof(Code), STAGE = 4 * PER_WORD, PAIRS = RUN * STAGE / 2;
constexpr u32 ROW_TILES = ceil_div(ROWS, TILE_ROWS), TILES = SPLITS * ROW_TILES * COLUMN_TILES;
constexpr bool SIGN_MAGNITUDE = sizeof(Code) == 2;

using EightCodes = Words<2 * sizeof(Code)>;

// The codes at `k` and after it that fit in a word, and zeros past the row's end.
DEVICE u32 load_codes(const Code* row, u32 k) {
  if constexpr (DEPTH % PER_WORD == 0) return k < DEPTH ? __ldcg(reinterpret_cast<const u32*>(row + k)) : 0;
  u32 word = 0;
#pragma unroll
  for (int i = 0; i < PER_WORD; ++i) word |= (k + i < DEPTH ? row[k + i] : 0) << 32 / PER_WORD * i;
  return word;
}

DEVICE u32 own_parity() { return threadIdx.x / 4 % 2; }
DEVICE u32 own_chunk() { return threadIdx.x / 32 % 4; }
DEVICE u32 own_a() { return threadIdx.x / 128 * 128 + threadIdx.x / 16 % 2 * 64 + threadIdx.x % 4 * 16 + (threadIdx.x / 8 % 2 ^ own_parity()) * 8; }

// One thread's share of building two slices: 8 columns of one of them, for 8 values of a from own_a(). The loads of a
// quarter of a warp cover each bank once, and so do its stores.
struct Piece {
  Words<4> columns[8];

  DEVICE Piece(const Words<4>* __restrict__ table, const EightCodes& b) {
#pragma unroll
    for (int n = 0; n < 8; ++n) columns[n] = table[code_at<Code>(b.at, n) % 256 * 32];
  }

  DEVICE void store(u8* buffer, const EightCodes& b) const {
    buffer += own_a() * 256 + own_parity() * 64 + (own_chunk() ^ threadIdx.x % 4) * 16;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      auto pair = [&](int n) {
        const u32 signs = SIGN_MAGNITUDE ? (b.at[n / 2] >> 8 & 0x10001) * 0xffff : 0;
        return __byte_perm(columns[n].at[i / 2], columns[n + 1].at[i / 2], i % 2 ? 0x7632 : 0x5410) ^ signs;
      };
      *reinterpret_cast<uint4*>(buffer + 256 * i) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
};

// Sums of 8 columns of one row. Whole words are added and may wrap; the high halves' sums recover the low halves'.
struct Sums {
  u32 whole[4] = {}, high[4] = {};

  // Adds the slices' rows for codes `first` and `first + 1` of the word `codes`.
  DEVICE void add(const u8* buffer, u32 codes, int first) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 parity = own_parity() ^ i, byte = (first + parity) * sizeof(Code);
      const u32 twice = __byte_perm(codes, 0, 0x4400 + 0x11 * byte);
      const auto row = *reinterpret_cast<const Words<4>*>(buffer + (twice & 0xff30 ^ (parity * 64 + threadIdx.x % 4 * 16)));
      const u32 sign = SIGN_MAGNITUDE ? -(codes >> (8 * byte + 8) & 1) : 0;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const u32 word = row.at[c] ^ sign;
        whole[c] += word, high[c] = __dp2a_lo(word, 0x0100u, high[c]);
      }
    }
  }

  DEVICE int at(int column) const { return column % 2 ? high[column / 2] : whole[column / 2] - (high[column / 2] << 16); }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const Code* a, const EightCodes* b, const Words<4>* __restrict__ table, int* out, const __grid_constant__ Batch batch) {
  extern __shared__ uint4 memory[];
  u8* slices = reinterpret_cast<u8*>(memory);
  const u32 item = blockIdx.x / TILES, tile = blockIdx.x % TILES, split = tile / (TILES / SPLITS);
  const u32 row = tile / COLUMN_TILES % ROW_TILES * TILE_ROWS + threadIdx.x / 4, quad_lane = threadIdx.x % 4;
  constexpr u64 B_PITCH = 4 * COLUMN_TILES;
  a += (batch.item(0, item) * ROWS + row) * DEPTH;
  b += ((batch.item(1, item) * SPLITS + split) * 2 * PAIRS + own_parity()) * B_PITCH + tile % COLUMN_TILES * 4 + own_chunk();

  auto has_row = [&](int r) { return ROWS % TILE_ROWS == 0 || 64 * r < int(ROWS - row); };

  // The four threads of a row hold a word of its codes each, and pass them round.
  u32 held[THREAD_ROWS], codes[THREAD_ROWS];
  auto hold = [&](u32 stage) {
#pragma unroll
    for (int r = 0; r < THREAD_ROWS; ++r) {
      const u32 k = (split * RUN + stage) * STAGE + quad_lane * PER_WORD;
      held[r] = has_row(r) ? load_codes(a + u64(64 * r) * DEPTH, k) : 0;
    }
  };
  hold(0);
  table += own_a() / 8;
  Piece(table, b[0]).store(slices, b[0]);
  EightCodes next = b[2 * B_PITCH];
  __syncthreads();

  Sums sums[THREAD_ROWS];
#pragma unroll 1
  for (u32 two = 0; two < PAIRS; two += 2) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 pair = two + i, word = 2 * pair / PER_WORD;
      const EightCodes columns = next;
      const Piece piece(table, columns);
      next = b[min(pair + 2, PAIRS - 1) * 2 * B_PITCH];
      if (2 * i % PER_WORD == 0) {
#pragma unroll
        for (int r = 0; r < THREAD_ROWS; ++r) codes[r] = __shfl_sync(~0u, held[r], word % 4, 4);
        if (word % 4 == 3) hold(word / 4 + 1);
      }
#pragma unroll
      for (int r = 0; r < THREAD_ROWS; ++r) sums[r].add(slices + 128 * i, codes[r], 2 * i % PER_WORD);
      piece.store(slices + 128 * (1 - i), columns);
      __syncthreads();
    }
  }

  const u32 column = tile % COLUMN_TILES * 32 + 8 * quad_lane, base = split ? 0 : BASE;
  out += ((u64(item) * SPLITS + split) * ROWS + row) * COLUMNS + column;
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
    for (int c = 0; c < 8; c += 4) {
      auto sum = [&](int i) { return int(sums[r].at(c + i) + base); };
      if (has_row(r)) store_four<32>(out + u64(64 * r) * COLUMNS + c, column + c, {sum(0), sum(1), sum(2), sum(3)});
    }
}
