// A matmul through a table of any rank, as sums of table rows.
//
// For each k, a block builds slice[a][n] = table[a, b[k, n]] for its 32 columns in shared memory. Every output row then
// adds the slice's row a[m, k], eight products to a 16-byte load, so one slice serves up to 1,024 rows.
//
//   table    (b, a), unsigned 16-bit. With SHARED_TABLE a block copies it, and otherwise leaves it to the L1 cache
//   a        (ROWS, DEPTH) codes;   b   (DEPTH, COLUMNS) codes, padded with zeros to whole runs and tiles
//   out      (split of K, ROWS, COLUMNS). BASE, added once, undoes the table's offset and the padding of K
//
// A turn adds two values of k and builds the next two slices. Neighbouring rows take the two in opposite orders, so
// they never meet in a bank. With two-byte codes, the instruction that adds a product also applies its sign.
#include "approx.cuh"

constexpr int THREADS = 256, TILE_ROWS = 64 * THREAD_ROWS, COLUMN_TILES = ceil_div(COLUMNS, 32);
constexpr int PER_WORD = 4 / sizeof(Code), STAGE_TURNS = 2 * PER_WORD, TURNS = RUN * STAGE_TURNS;
constexpr int ROW_PAIRS = THREAD_ROWS / 2, PAIRS_A_TURN = ceil_div(ROW_PAIRS, STAGE_TURNS);
constexpr u32 ROW_TILES = ceil_div(ROWS, TILE_ROWS), TILES = SPLITS * ROW_TILES * COLUMN_TILES;
constexpr bool SIGN_MAGNITUDE = sizeof(Code) == 2;

struct Shared {
  u8 slices[256 * 256];  // [a][turn % 2][k % 2][32 columns]; bits 4 and 5 of a XOR the 16-byte chunks.
  uint2 codes[2][4][ROW_PAIRS * 64 + 4];  // [stage % 2][word of 16 bytes of K][two of a quad's rows][quad]
  uint4 table[SHARED_TABLE ? 256 * 32 : 1];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

using FourCodes = Words<sizeof(Code)>;

// The columns of chunk q, among the 32 from `row`: 4q to 4q + 3, and the four that lie 16 on.
struct EightCodes {
  u32 at[2 * sizeof(Code)];

  DEVICE EightCodes(const FourCodes* row, u32 q) {
    const FourCodes first = row[q], second = row[q + 4];
#pragma unroll
    for (int i = 0; i < sizeof(Code); ++i) at[i] = first.at[i], at[sizeof(Code) + i] = second.at[i];
  }
};

DEVICE u32 own_quad() { return threadIdx.x / 4; }  // Four threads share rows, and take 8 columns each.
DEVICE u32 own_parity() { return own_quad() % 2; }
DEVICE u32 own_chunk() { return threadIdx.x / 32 % 4; }
DEVICE u32 own_a() {
  return threadIdx.x / 128 * 128 + threadIdx.x / 16 % 2 * 64 + threadIdx.x % 4 * 16 +
         (threadIdx.x / 8 % 2 ^ own_parity()) * 8;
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
  Words<4> columns[8];

  DEVICE Piece(const uint4* table, const EightCodes& b) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const uint4* row = table + code_at<Code>(b.at, n) % 256 * 32;
      const uint4 entries = SHARED_TABLE ? *row : __ldg(row);
      columns[n] = {entries.x, entries.y, entries.z, entries.w};
    }
  }

  DEVICE void store(Shared& shared, u32 turn) const {
    u8* to = shared.slices + own_a() * 256 + turn % 2 * 128 + own_parity() * 64 + (own_chunk() ^ threadIdx.x % 4) * 16;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const u32 halves = i % 2 ? 0x7632 : 0x5410;
      auto pair = [&](int n) { return __byte_perm(columns[n].at[i / 2], columns[n + 1].at[i / 2], halves); };
      *reinterpret_cast<uint4*>(to + 256 * i) = {pair(0), pair(2), pair(4), pair(6)};
    }
  }
};

// `sum` plus the unsigned halves of `word` times the two signed bytes of `factors`' half HALF.
template <int HALF>
DEVICE u32 add_halves(u32 sum, u32 word, u32 factors) {
  if constexpr (HALF) asm("dp2a.hi.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(factors));
  else asm("dp2a.lo.u32.s32 %0, %1, %2, %0;" : "+r"(sum) : "r"(word), "r"(factors));
  return sum;
}

// Sums of 8 columns of one row. For one-byte codes, `low` adds whole words and may wrap, and `high` corrects it.
struct Sums {
  u32 low[4] = {}, high[4] = {};

  // Adds the slices' rows for the two of `codes` that belong to this turn. Each word of `signs` has those of
  // two columns, as the bytes (+-1, 0, 0, +-1).
  DEVICE void add(const Shared& shared, u32 codes, u32 turn, const u32 (&signs)[2][4]) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const u32 parity = own_parity() ^ i, byte = (2 * turn % PER_WORD + parity) * sizeof(Code);
      const u32 place = turn % 2 * 128 + parity * 64 + threadIdx.x % 4 * 16;
      const u32 twice = __byte_perm(codes, 0, 0x4400 + 0x11 * byte);
      const auto row = *reinterpret_cast<const Words<4>*>(shared.slices + (twice & 0xff30 ^ place));
      const u32 negate = (codes >> (8 * byte + 8) & 1) * 0xfe0000fe;
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        const u32 factors = SIGN_MAGNITUDE ? signs[i][c] ^ negate : 0x01000001;
        low[c] = SIGN_MAGNITUDE ? add_halves<0>(low[c], row.at[c], factors) : low[c] + row.at[c];
        high[c] = add_halves<1>(high[c], row.at[c], factors);
      }
    }
  }

  DEVICE int at(int column) const {
    return column % 2 ? high[column / 2] : low[column / 2] - (SIGN_MAGNITUDE ? 0 : high[column / 2] << 16);
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const Code* a, const FourCodes* __restrict__ b, const uint4* table, int* out, const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) Shared memory[];
  Shared& shared = memory[0];
  const u32 item = blockIdx.x / TILES, tile = blockIdx.x % TILES, split = tile / (TILES / SPLITS);
  const u32 row = tile / COLUMN_TILES % ROW_TILES * TILE_ROWS + own_quad(), word = threadIdx.x % 4;
  constexpr u64 B_PITCH = 8 * COLUMN_TILES;
  a += (batch.item(0, item) * ROWS + row) * DEPTH;
  b += ((batch.item(1, item) * SPLITS + split) * 2 * TURNS) * B_PITCH + tile % COLUMN_TILES * 8;
  auto to_build = [&](u32 turn) {
    return EightCodes(b + (2 * min(turn, TURNS - 1) + own_parity()) * B_PITCH, own_chunk());
  };
  if constexpr (SHARED_TABLE) {
#pragma unroll 16
    for (int i = 0; i < 256 * 32; i += THREADS) shared.table[i + threadIdx.x] = __ldg(table + i + threadIdx.x);
    __syncthreads();
    table = shared.table;
  }
  table += own_a() / 8;

  auto has_row = [&](u32 r) { return r < THREAD_ROWS && (ROWS % TILE_ROWS == 0 || row + 64 * r < ROWS); };
  auto fetch_codes = [&](u32 stage, u32 pair) {
    const u32 k = ((split * RUN + stage) * 4 + word) * PER_WORD;
    auto fetch = [&](u32 r) { return load_codes(a + u64(64 * r) * DEPTH, has_row(r) ? k : DEPTH); };
    return make_uint2(fetch(2 * pair), fetch(2 * pair + 1));
  };
#pragma unroll
  for (int pair = 0; pair < ROW_PAIRS; ++pair) shared.codes[0][word][pair * 64 + own_quad()] = fetch_codes(0, pair);
  Piece(table, to_build(0)).store(shared, 0);
  Piece piece(table, to_build(1));
  EightCodes later = to_build(2);
  __syncthreads();

  Sums sums[THREAD_ROWS];
#pragma unroll 1
  for (u32 turn = 0; turn < TURNS; ++turn) {
    // Each turn also brings in a few rows of the next stage's codes.
    const u32 stage = turn / STAGE_TURNS, first_pair = turn % STAGE_TURNS * PAIRS_A_TURN;
    uint2 fetched[PAIRS_A_TURN];
#pragma unroll
    for (int i = 0; i < PAIRS_A_TURN; ++i) fetched[i] = fetch_codes(stage + 1, first_pair + i);
    piece.store(shared, turn + 1);
    piece = Piece(table, later);
    later = to_build(turn + 3);
    u32 signs[2][4];
    if constexpr (SIGN_MAGNITUDE)
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const EightCodes own(b + (2 * turn + (own_parity() ^ i)) * B_PITCH, word);
#pragma unroll
        for (int c = 0; c < 4; ++c) signs[i][c] = (own.at[c] >> 8 & 1 | own.at[c] & 1 << 24) * 0xfe ^ 0x01000001;
      }
#pragma unroll
    for (int pair = 0; pair < ROW_PAIRS; ++pair) {
      const uint2 codes = shared.codes[stage % 2][2 * turn / PER_WORD % 4][pair * 64 + own_quad()];
      sums[2 * pair].add(shared, codes.x, turn, signs);
      sums[2 * pair + 1].add(shared, codes.y, turn, signs);
    }
#pragma unroll
    for (int i = 0; i < PAIRS_A_TURN; ++i)
      if (first_pair + i < ROW_PAIRS)
        shared.codes[1 - stage % 2][word][(first_pair + i) * 64 + own_quad()] = fetched[i];
    __syncthreads();
  }

  const u32 column = tile % COLUMN_TILES * 32, warp_row = row - own_quad() % 8, base = split ? 0 : BASE;
  out += ((u64(item) * SPLITS + split) * ROWS + warp_row) * COLUMNS + column;
  StoreScratch& scratch = reinterpret_cast<StoreScratch*>(shared.slices)[threadIdx.x / 32];
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r)
    store_rows<32>(out + u64(64 * r) * COLUMNS, COLUMNS, ROWS - int(warp_row + 64 * r), COLUMNS - int(column), scratch,
                   [&](int c, int i) { return int(sums[r].at(c / 4 + i) + base); });
}
