// The cotangent of one complex64 operand of a beamformer, from the cotangent of its result. Beam voltages are computed
// again and never leave registers.
//
// A beam voltage is symmetric in weights and voltages, so one kernel serves both. `rows` (ROWS, ROW_POLS, antenna) is
// the operand whose cotangent is wanted, and `columns` (COLUMNS, COLUMN_POLS, antenna) is the other one. The result is
// (PARTS, ROWS, POLS, antenna), to be summed over parts, and over pols if the rows have one.
//
// A block owns one pol of 64 rows and OWN_CHUNKS chunks of antennas, and walks over one part of the columns. It forms a
// tile of beam voltages y, turns it into z = dL/dRe y + i dL/dIm y, and adds z times the conjugate columns to its
// totals. The first product leaves z in the layout that the second takes, and both read the same shared tile.
// With two BUFFERS, the next tile is filled during the second product.
#include "complex_product.cuh"
#include "detect.cuh"

constexpr u32 ROWS = FOR_WEIGHTS ? BEAMS : SAMPLES, COLUMNS = FOR_WEIGHTS ? SAMPLES : BEAMS;
constexpr int ROW_POLS = FOR_WEIGHTS ? WEIGHT_POLS : VOLTAGE_POLS;
constexpr int COLUMN_POLS = FOR_WEIGHTS ? VOLTAGE_POLS : WEIGHT_POLS;
constexpr u32 ROW_TILES = ceil_div(ROWS, THREADS / 2), ANTENNA_TILES = CHUNKS / OWN_CHUNKS;

// The pols of y that one pol of z depends on: its own, and for coherency the other one too.
constexpr int NEEDED = DETECTOR == COHERENCY ? 2 : DETECTOR == POWER, STAGED = DETECTOR == COHERENCY ? COLUMN_POLS : 1;
using Tile = Columns<Column, TILE_COLUMNS>;
constexpr int BUFFER_BYTES = STAGED * CHUNKS * Tile::BYTES;

// So many neighbouring columns are sure to share a cotangent, which is then loaded once.
constexpr int GRAIN = !FOR_WEIGHTS ? 1 : INTEGRATE % TILE_COLUMNS ? INTEGRATE & -INTEGRATE : TILE_COLUMNS;

// A thread's own pieces of the first STASHED chunks of its rows, in shared memory. Others are split for every tile.
struct Stash {
  uint4* mine;

  DEVICE uint4& at(int index, int i) const { return mine[(index * PIECES * STEPS + i) * THREADS]; }

  DEVICE void put(const Rows<float2>::Pieces& a, int index) const {
#pragma unroll
    for (int i = 0; i < PIECES * STEPS; ++i) {
      const u32* r = a[i / STEPS][i % STEPS];
      at(index, i) = {r[0], r[1], r[2], r[3]};
    }
  }

  DEVICE void get(Rows<float2>::Pieces& a, int index) const {
#pragma unroll
    for (int i = 0; i < PIECES * STEPS; ++i) {
      const uint4 words = at(index, i);
      u32* r = a[i / STEPS][i % STEPS];
      r[0] = words.x, r[1] = words.y, r[2] = words.z, r[3] = words.w;
    }
  }
};

// z of one beam and sample, but for a constant factor, from y of its own pol and of the other.
DEVICE float2 steepest(const float* cotangent, u32 beam, u32 sample, int pol, float2 own, float2 other) {
  // Rows and columns past the end are zeros, so any cotangent will do for them.
  const u64 index = u64(min(beam, BEAMS - 1)) * WINDOWS + min(sample / INTEGRATE, WINDOWS - 1);
  if constexpr (DETECTOR == VOLTAGE) {
    const float2 c = __ldg((const float2*)cotangent + index * POLS + pol);
    return {c.x, -c.y};
  } else if constexpr (DETECTOR == POWER) {
    const float c = __ldg(cotangent + index);
    return {c * own.x, c * own.y};
  } else {
    const float4 c = __ldg((const float4*)cotangent + index);
    const float same = 2 * (pol ? c.y : c.x), turned = pol ? -c.w : c.w;
    return {same * own.x + c.z * other.x - turned * other.y, same * own.y + c.z * other.y + turned * other.x};
  }
}

extern "C" __global__ __launch_bounds__(THREADS, 1) void kernel(
    const float2* rows, const Column* columns, const float* cotangent, float2* result,
    const __grid_constant__ Batch batch) {
  extern __shared__ __align__(128) char tiles[];
  const u32 q = threadIdx.x % 4;
  const u32 row = blockIdx.x % ROW_TILES * (THREADS / 2) + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const u32 first_chunk = blockIdx.x / ROW_TILES % ANTENNA_TILES * OWN_CHUNKS;
  const u32 rest = blockIdx.x / ROW_TILES / ANTENNA_TILES;
  const u32 pol = rest % POLS, part = rest / POLS % PARTS, item = rest / POLS / PARTS;
  rows += (batch.item(0, item) * ROWS + row) * ROW_POLS * ANTENNAS;
  columns += batch.item(1, item) * COLUMNS * COLUMN_POLS * ANTENNAS;
  cotangent += batch.item(2, item) * BEAMS * WINDOWS * (DETECTOR == VOLTAGE ? 2 * POLS : PRODUCTS);
  result += ((u64(item) * PARTS + part) * ROWS + row) * POLS * ANTENNAS + pol * ANTENNAS;

  // Chunk number `index` of the rows, counted over their own pol and then the other.
  auto split_rows = [&](Rows<float2>::Pieces& a, u32 index) {
    Rows<float2> loaded;
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const float2* from = rows + (8 * h * ROW_POLS + (pol ^ index / CHUNKS) % ROW_POLS) * ANTENNAS;
      loaded.load(h, from, index % CHUNKS, row + 8 * h < ROWS);
    }
    loaded.split(a);
  };
  Stash stash{(uint4*)(tiles + BUFFERS * BUFFER_BYTES) + threadIdx.x};
#pragma unroll 1
  for (int index = 0; index < STASHED; ++index) {
    Rows<float2>::Pieces a;
    split_rows(a, index);
    stash.put(a, index);
  }

  auto fill_columns = [&](u32 first, u32 buffer) {
#pragma unroll 1
    for (int n = 0; n < STAGED; ++n)
      Tile::fill<CHUNKS>(tiles + buffer + n * CHUNKS * Tile::BYTES, 0, [&](u32 column, bool& valid) {
        valid = first + column < COLUMNS;
        return columns + (u64(first + column) * COLUMN_POLS + (pol ^ n) % COLUMN_POLS) * ANTENNAS;
      });
  };
  fill_columns(part * TILE_COLUMNS, 0);

  float totals[OWN_CHUNKS][8 * STEPS] = {};
  u32 buffer = 0;
#pragma unroll 1
  for (u32 tile = part; tile < ceil_div(COLUMNS, TILE_COLUMNS); tile += PARTS) {
    const u32 first = tile * TILE_COLUMNS, next = first + PARTS * TILE_COLUMNS, filled = shared_address(tiles) + buffer;
    sync_columns();

    float y[2][TILE_COLUMNS] = {};
#pragma unroll
    for (int n = 0; n < NEEDED; ++n)
#pragma unroll(CHUNKS == 2 ? 2 : 1)
      for (int chunk = 0; chunk < CHUNKS; ++chunk) {
        Rows<float2>::Pieces a;
        const int index = n % ROW_POLS * CHUNKS + chunk;
        if (index < STASHED) stash.get(a, index);
        else split_rows(a, index);
        float partial[TILE_COLUMNS];
        Tile::multiply(partial, a, filled + (n % STAGED * CHUNKS + chunk) * Tile::BYTES);
        finish(partial);
#pragma unroll
        for (int r = 0; r < TILE_COLUMNS; ++r) y[n][r] = chunk ? y[n][r] + partial[r] : partial[r];
      }

    u32 z[PIECES][TILE_COLUMNS / 8][4];
#pragma unroll
    for (int r = 0; r < TILE_COLUMNS / 2; ++r) {
      const u32 i = row + r % 2 * 8, j = first + (GRAIN < 4 ? r / 2 * 4 + q : r / 2 * 4 / GRAIN * GRAIN);
      const float2 own = {y[0][2 * r], y[0][2 * r + 1]}, other = {y[1][2 * r], y[1][2 * r + 1]};
      float2 value = steepest(cotangent, FOR_WEIGHTS ? i : j, FOR_WEIGHTS ? j : i, pol, own, other);
#pragma unroll
      for (int piece = 0; piece < PIECES; ++piece) z[piece][r / 4][r % 4] = take_piece(value);
    }
    float partial[OWN_CHUNKS][8 * STEPS];
#pragma unroll
    for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
      Tile::multiply<true>(partial[chunk], z, filled + (first_chunk + chunk) * Tile::BYTES);
    if constexpr (BUFFERS == 2) fill_columns(next, buffer ^= BUFFER_BYTES);
#pragma unroll
    for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk) finish(partial[chunk]), add_to(totals[chunk], partial[chunk]);
    if constexpr (BUFFERS == 1) __syncthreads(), fill_columns(next, 0);
  }

  // JAX's cotangent is the conjugate of the steepest ascent.
  constexpr float SCALE = (DETECTOR == POWER ? 2.0f : 1.0f) / (AVERAGE ? INTEGRATE : 1);
#pragma unroll
  for (int chunk = 0; chunk < OWN_CHUNKS; ++chunk)
#pragma unroll
    for (int r = 0; r < 4 * STEPS; ++r) {
      const int h = r % 2, antenna = 8 * STEPS * (first_chunk + chunk) + antenna_at(r / 4, q) + r / 2 % 2;
      if (row + 8 * h < ROWS && antenna < ANTENNAS)
        result[8 * h * POLS * ANTENNAS + antenna] = {SCALE * totals[chunk][2 * r], -SCALE * totals[chunk][2 * r + 1]};
    }
}
