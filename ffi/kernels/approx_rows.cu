// A matmul through a table of any rank, as sums of table rows.
//
// For each k, a block builds slice[a][n] = table[a, b[k, n]] for its 16 columns in shared memory. Every output row then
// adds the slice's row a[m, k], eight products to a 16-byte load, so one slice serves up to 2,048 rows.
//
//   table    (b, a), unsigned 16-bit. With SHARED_TABLE a block copies it, and otherwise leaves it to the caches
//   a        (ROWS, DEPTH) codes;   b   (DEPTH, COLUMNS) codes, padded with zeros to whole runs and tiles
//   out      (split of K, ROWS, COLUMNS). BASE, added once, undoes the table's offset and the padding of K
//
// A turn adds four values of k and builds the next four slices. Four neighbouring rows take them in different orders,
// so they never meet in a bank. With two-byte codes, the instruction that adds a product also applies its sign.
#include "approx.cuh"

// Two threads make a pair, which shares rows PAIRS apart. Each takes one half of the columns.
constexpr int THREADS = 256, PAIRS = THREADS / 2, TILE_ROWS = PAIRS * THREAD_ROWS, COLUMN_TILES = ceil_div(COLUMNS, 16);
constexpr int GROUP_ROWS = ceil_div(THREAD_ROWS, 4), GROUPS = THREAD_ROWS / GROUP_ROWS;
constexpr u32 ROW_TILES = ceil_div(ROWS, TILE_ROWS), TILES = SPLITS * ROW_TILES * COLUMN_TILES;
constexpr bool SIGN_MAGNITUDE = sizeof(Code) == 2, SKEWED = DEPTH * sizeof(Code) % 4;

using FourCodes = Words<sizeof(Code)>;

struct alignas(16) GroupCodes {  // One turn's, for a group of a pair's rows.
  FourCodes rows[GROUP_ROWS];
};

struct Shared {
  u8 slices[256 * 256];                      // [a][turn % 2][k % 4][16 columns]
  GroupCodes codes[4][GROUPS * PAIRS + 2];   // [turn % 4][group][pair]
  uint4 table[SHARED_TABLE ? 256 * 32 : 1];  // [b][a / 8]
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

// One half of the 16 columns from `row`: 4 half to 4 half + 3, and the four that lie 8 on.
struct EightCodes {
  u32 at[2 * sizeof(Code)];

  DEVICE EightCodes(const FourCodes* row, u32 half) {
    const FourCodes first = row[half], second = row[half + 2];
#pragma unroll
    for (int i = 0; i < sizeof(Code); ++i) at[i] = first.at[i], at[sizeof(Code) + i] = second.at[i];
  }
};

DEVICE u32 own_pair() { return threadIdx.x / 2; }
DEVICE u32 own_half() { return threadIdx.x % 2; }
DEVICE u32 own_k() { return own_pair() % 4; }

// A warp's codes of `a` for one group of rows and four turns, on their way to shared memory. A quad reads a row.
// The groups take turns, so that each row is read 16 codes at a time and yet no code waits in a second buffer.
struct Refill {
  u32 words[2][GROUP_ROWS][sizeof(Code) + SKEWED] = {}, shift = 0, group, turn;

  static DEVICE u32 pair(int h) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * h; }

  // `a` starts at the tile's first row and the run's first code, and has `rows` and `depth` left from there.
  DEVICE Refill(const Code* a, int rows, int depth, u32 group, u32 first)
      : group(group), turn(first + threadIdx.x % 4) {
    const int row = group * GROUP_ROWS * PAIRS + pair(0), left = depth - 4 * int(turn);
    a += u64(row) * DEPTH + 4 * turn, rows -= row;
    auto each_row = [&](auto load) {
#pragma unroll
      for (int i = 0; i < 2 * GROUP_ROWS; ++i) {
        const int step = i / 2 * PAIRS + i % 2 * 8;
        if (ROWS % TILE_ROWS == 0 || step < rows) load(words[i % 2][i / 2], a + u64(step) * DEPTH);
      }
    };
    if (GROUPS < 4 && group >= GROUPS) return;
    if (left >= (SKEWED ? 8 : 4)) {
      const u32 skew = SKEWED ? u64(a) % 4 : 0;
      shift = 8 * skew;
      each_row([&](auto& to, const Code* from) {
#pragma unroll
        for (int i = 0; i < sizeof(Code) + SKEWED; ++i)
          to[i] = __ldcg(reinterpret_cast<const u32*>(from - skew / sizeof(Code)) + i);
      });
    } else if (DEPTH % 4 && left > 0) {  // Whole words would reach past the row's end.
      each_row([&](auto& to, const Code* from) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (i < left) to[i * sizeof(Code) / 4] |= u32(from[i]) << 8 * (i * sizeof(Code) % 4);
      });
    }
  }

  DEVICE void store(Shared& shared) const {
    if (GROUPS < 4 && group >= GROUPS) return;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      GroupCodes codes;
#pragma unroll
      for (int r = 0; r < GROUP_ROWS; ++r)
#pragma unroll
        for (int i = 0; i < sizeof(Code); ++i)
          codes.rows[r].at[i] = __funnelshift_r(words[h][r][i], words[h][r][i + SKEWED], shift);
      shared.codes[turn % 4][group * PAIRS + pair(h)] = codes;
    }
  }
};

// One thread's share of building four slices: its half of the columns of slice own_k(), for 8 values of a. The loads of
// a quarter of a warp cover each bank once, and so do its stores.
struct Piece {
  Words<4> columns[8];

  static DEVICE u32 first_a() { return 8 * (threadIdx.x / 8 ^ threadIdx.x % 8); }

  DEVICE Piece(const uint4* table, const EightCodes& b) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const uint4 entries = table[code_at<Code>(b.at, n) % 256 * 32 + first_a() / 8];
      columns[n] = {entries.x, entries.y, entries.z, entries.w};
    }
  }

  DEVICE void store(Shared& shared, u32 turn) const {
    u8* to = shared.slices + first_a() * 256 + turn % 2 * 128 + threadIdx.x % 8 * 16;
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

  // Adds the four slices' rows for `codes`. A word of `signs` has two columns', as the bytes (+-1, 0, 0, +-1).
  DEVICE void add(const Shared& shared, const FourCodes& codes, u32 turn, const u32 (&signs)[4][4]) {
    const u32 first = codes.at[0], last = codes.at[sizeof(Code) - 1];
    const u32 magnitudes = SIGN_MAGNITUDE ? __byte_perm(first, last, 0x6420) : first;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const u32 k = own_k() ^ i, place = turn % 2 * 128 + k * 32 + own_half() * 16;
      const u32 offset = __byte_perm(magnitudes, place, 0x5504 + 16 * k);  // 256 a + place
      const auto row = *reinterpret_cast<const Words<4>*>(shared.slices + offset);
      const u32 negate = (__byte_perm(first, last, 0x7531) >> 8 * k & 1) * 0xfe0000fe;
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

  // Stores the sums plus `base`, from the thread's first column, where the row has `columns` left.
  DEVICE void store(int* to, int columns, u32 base) const {
#pragma unroll
    for (int c = 0; c < 16; c += 8) {
      const u32 four[] = {at(c / 2) + base, at(c / 2 + 1) + base, at(c / 2 + 2) + base, at(c / 2 + 3) + base};
      if constexpr (COLUMNS % 4) {
#pragma unroll
        for (int i = 0; i < 4; ++i)
          if (c + i < columns) to[c + i] = four[i];
      } else if (c < columns) {
        __stcs(reinterpret_cast<uint4*>(to + c), {four[0], four[1], four[2], four[3]});
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const Code* __restrict__ a, const FourCodes* __restrict__ b, const uint4* __restrict__ entries, int* out,
    const __grid_constant__ Batch batch) {
  extern __shared__ __align__(16) Shared memory[];
  Shared& shared = memory[0];
  const u32 item = blockIdx.x / TILES, tile = blockIdx.x % TILES, split = tile / (TILES / SPLITS);
  const u32 row = tile / COLUMN_TILES % ROW_TILES * TILE_ROWS, first_k = split * 4 * TURNS;
  constexpr u64 B_PITCH = 4 * COLUMN_TILES;
  a += (batch.item(0, item) * ROWS + row) * DEPTH + first_k;
  b += (batch.item(1, item) * SPLITS * 4 * TURNS + first_k) * B_PITCH + tile % COLUMN_TILES * 4;
  auto b_codes = [&](u32 turn, u32 k) { return EightCodes(b + (4 * min(turn, TURNS - 1) + k) * B_PITCH, own_half()); };
  auto refill = [&](u32 group, u32 first) { return Refill(a, ROWS - row, DEPTH - first_k, group, first); };

  const uint4* table = SHARED_TABLE ? shared.table : entries;
  if constexpr (SHARED_TABLE)
#pragma unroll 16
    for (int i = 0; i < 256 * 32; i += THREADS) shared.table[i + threadIdx.x] = entries[i + threadIdx.x];
#pragma unroll 1
  for (int group = 0; group < GROUPS; ++group) refill(group, 0).store(shared);
  __syncthreads();
  Piece(table, b_codes(0, own_k())).store(shared, 0);
  EightCodes later = b_codes(1, own_k());
  __syncthreads();

  Sums sums[THREAD_ROWS];
#pragma unroll 1
  for (u32 turn = 0; turn < TURNS; ++turn) {
    const Refill next = refill(turn % 4, turn + 1);
    const Piece piece(table, later);
    later = b_codes(turn + 2, own_k());
    if constexpr (SHARED_TABLE) piece.store(shared, turn + 1);
    u32 signs[4][4];
    if constexpr (SIGN_MAGNITUDE)
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const EightCodes own = b_codes(turn, own_k() ^ i);
#pragma unroll
        for (int c = 0; c < 4; ++c) signs[i][c] = (own.at[c] >> 8 & 1 | own.at[c] & 1 << 24) * 0xfe ^ 0x01000001;
      }
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
      const GroupCodes codes = shared.codes[turn % 4][group * PAIRS + own_pair()];
#pragma unroll
      for (int r = 0; r < GROUP_ROWS; ++r) sums[group * GROUP_ROWS + r].add(shared, codes.rows[r], turn, signs);
    }
    __syncwarp();
    next.store(shared);
    if constexpr (!SHARED_TABLE) piece.store(shared, turn + 1);  // The caches have had the whole turn to answer.
    __syncthreads();
  }

  const u32 column = tile % COLUMN_TILES * 16 + 4 * own_half();
  out += ((u64(item) * SPLITS + split) * ROWS + row + own_pair()) * COLUMNS + column;
#pragma unroll
  for (int r = 0; r < THREAD_ROWS; ++r)
    if (row + own_pair() + r * PAIRS < ROWS)
      sums[r].store(out + u64(r * PAIRS) * COLUMNS, COLUMNS - int(column), split ? 0 : BASE);
}
