// A matmul through a table of any rank, as sums of table rows.
//
// For each k, a block builds slice[a][n] = table[a, b[k, n]] for its 32 columns in shared memory. Every output row then
// adds the slice's row a[m, k], eight products to a 16-byte load, so one slice serves up to 1,024 rows.
//
//   table    (b, a), unsigned 16-bit, small enough to stay in the L1 cache
//   a        (ROWS, DEPTH) codes;   b   (DEPTH, COLUMNS) codes, padded with zeros to whole runs and tiles
//   out      (split of K, ROWS, COLUMNS). BASE, added once, undoes the table's offset and the padding of K
//
// A turn adds two values of k and builds the next two slices. Neighbouring rows take the two in opposite orders, so
// they never meet in a bank. A negative product of two-byte codes is added as its complement, 65535 - |product|, and
// the caller takes the 65535s off.
#include "approx.cuh"

constexpr int THREADS = 256, TILE_ROWS = 64 * THREAD_ROWS, COLUMN_TILES = ceil_div(COLUMNS, 32);
constexpr int PER_WORD = 4 / sizeof(Code), STAGE_TURNS = 2 * PER_WORD, TURNS = RUN * STAGE_TURNS;
constexpr int ROW_PAIRS = THREAD_ROWS / 2, PAIRS_A_TURN = ceil_div(ROW_PAIRS, STAGE_TURNS);
constexpr u32 ROW_TILES = ceil_div(ROWS, TILE_ROWS), TILES = SPLITS * ROW_TILES * COLUMN_TILES;
constexpr bool SIGN_MAGNITUDE = sizeof(Code) == 2;

struct Shared {
  u8 slices[256 * 256];                    // [a][turn % 2][k % 2][32 columns]; bits 4 and 5 of a XOR the 16-byte chunks.
  uint2 codes[2][4][ROW_PAIRS * 64 + 4];   // [stage % 2][word of 16 bytes of K][two of a quad's rows][quad]
};

using EightCodes = Words<2 * sizeof(Code)>;

DEVICE u32 own_quad() { return threadIdx.x / 4; }  // Four threads share rows, and take 8 columns each.
DEVICE u32 own_parity() { return own_quad() % 2; }
DEVICE u32 own_chunk() { return threadIdx.x / 32 % 4; }
DEVICE u32 own_a() {
  return threadIdx.x / 128 * 128 + threadIdx.x / 16 % 2 * 64 + threadIdx.x % 4 * 16 + (threadIdx.x / 8 % 2 ^ own_parity()) * 8;
}

// The codes at `k` and after it that fit in a word, and zeros past the row's end.
DEVICE u32 load_codes(const Code* row, u32 k) {
  if constexpr (DEPTH % PER_WORD == 0) {
    return k < DEPTH ? __ldcg(reinterpret_cast<const u32*>(row + k)) : 0;
  } else {
    u32 word = 0;
#pragma unroll
    for (int i = 0; i < PER_WORD; ++i) word |= (k + i < DEPTH ? row[k + i] : 0) << 32 / PER_WORD * i;
    return word;
  }
}

// One thread's share of building two slices: 8 columns of one of them, for 8 values of a from own_a(). The loads of a
// quarter of a warp cover each bank once, and so do its stores.
struct Piece {
  EightCodes b;
  Words<4> columns[8];

  DEVICE Piece(const uint4* table, const EightCodes& codes) : b(codes) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const uint4 entries = __ldg(table + code_at<Code>(b.at, n) % 256 * 32);
      columns[n] = {entries.x, entries.y, entries.z, entries.w};
    }
  }

  DEVICE void store(Shared& shared, u32 turn) const {
    u8* to = shared.slices + own_a() * 256 + turn % 2 * 128 + own_parity() * 64 + (own_chunk() ^ threadIdx.x % 4) * 16;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      auto pair = [&](int n) {
        const u32 signs = SIGN_MAGNITUDE ? (b.at[n / 2] >> 8 & 0x10001) * 0xffff : 0;
        return __byte_perm(columns[n].at[i / 2], columns[n + 1].at[i / 2], i % 2 ? 0x7632 : 0x5410) ^ signs;
      };
      *reinterpret_cast<uint4*>(to + 256 * i) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
};

// Sums of 8 columns of one row. Whole words are added and may wrap; the high halves' sums recover the low halves'.
struct Sums {
  u32 whole[4] = {}, high[4] = {};

  // Adds the slices' rows for the two of `codes` that belong to this turn.
  DEVICE void add(const Shared& shared, u32 codes, u32 turn) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 parity = own_parity() ^ i, byte = (2 * turn % PER_WORD + parity) * sizeof(Code);
      const u32 place = turn % 2 * 128 + parity * 64 + threadIdx.x % 4 * 16;
      const u32 twice = __byte_perm(codes, 0, 0x4400 + 0x11 * byte);
      const auto row = *reinterpret_cast<const Words<4>*>(shared.slices + (twice & 0xff30 ^ place));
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
    const Code* a, const EightCodes* __restrict__ b, const uint4* table, int* out, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) Shared memory[];
  Shared& shared = memory[0];
  const u32 item = blockIdx.x / TILES, tile = blockIdx.x % TILES, split = tile / (TILES / SPLITS);
  const u32 row = tile / COLUMN_TILES % ROW_TILES * TILE_ROWS + own_quad(), word = threadIdx.x % 4;
  constexpr u64 B_PITCH = 4 * COLUMN_TILES;
  a += (batch.item(0, item) * ROWS + row) * DEPTH;
  b += ((batch.item(1, item) * SPLITS + split) * 2 * TURNS + own_parity()) * B_PITCH + tile % COLUMN_TILES * 4 + own_chunk();
  table += own_a() / 8;

  auto has_row = [&](u32 r) { return r < THREAD_ROWS && (ROWS % TILE_ROWS == 0 || row + 64 * r < ROWS); };
  auto fetch_codes = [&](u32 stage, u32 pair) {
    const u32 k = ((split * RUN + stage) * 4 + word) * PER_WORD;
    auto fetch = [&](u32 r) { return load_codes(a + u64(64 * r) * DEPTH, has_row(r) ? k : DEPTH); };
    return make_uint2(fetch(2 * pair), fetch(2 * pair + 1));
  };
#pragma unroll
  for (int pair = 0; pair < ROW_PAIRS; ++pair) shared.codes[0][word][pair * 64 + own_quad()] = fetch_codes(0, pair);
  Piece(table, b[0]).store(shared, 0);
  Piece piece(table, b[2 * B_PITCH]);
  __syncthreads();

  Sums sums[THREAD_ROWS];
#pragma unroll 1
  for (u32 turn = 0; turn < TURNS; ++turn) {
    // Each turn also brings in a few rows of the next stage's codes.
    const u32 stage = turn / STAGE_TURNS, first_pair = turn % STAGE_TURNS * PAIRS_A_TURN;
    uint2 fetched[PAIRS_A_TURN];
#pragma unroll
    for (int i = 0; i < PAIRS_A_TURN; ++i) fetched[i] = fetch_codes(stage + 1, first_pair + i);
    const EightCodes later = b[min(turn + 2, TURNS - 1) * 2 * B_PITCH];
#pragma unroll
    for (int pair = 0; pair < ROW_PAIRS; ++pair) {
      const uint2 codes = shared.codes[stage % 2][2 * turn / PER_WORD % 4][pair * 64 + own_quad()];
      sums[2 * pair].add(shared, codes.x, turn);
      sums[2 * pair + 1].add(shared, codes.y, turn);
    }
    piece.store(shared, turn + 1);
    piece = Piece(table, later);
#pragma unroll
    for (int i = 0; i < PAIRS_A_TURN; ++i)
      if (first_pair + i < ROW_PAIRS) shared.codes[1 - stage % 2][word][(first_pair + i) * 64 + own_quad()] = fetched[i];
    __syncthreads();
  }

  const u32 column = tile % COLUMN_TILES * 32 + 8 * word, base = split ? 0 : BASE;
  out += ((u64(item) * SPLITS + split) * ROWS + row) * COLUMNS + column;
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r)
#pragma unroll
    for (int c = 0; c < 8; c += 4) {
      auto sum = [&](int i) { return int(sums[r].at(c + i) + base); };
      if (has_row(r)) store_four<32>(out + u64(64 * r) * COLUMNS + c, column + c, {sum(0), sum(1), sum(2), sum(3)});
    }
}
