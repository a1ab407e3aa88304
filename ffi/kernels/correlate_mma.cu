// Visibilities on mma.sync, for every GPU from Ampere on. Layouts and the complex product: correlate.cuh.
//
// A TEAM of warps covers the tile, in blocks of 16 x 16. A small team has few barriers and reads shared memory least,
// so a warp takes all the blocks that its registers hold:
// - A lone tile is a triangle. A warp takes one of ROW_SETS, each a bit mask of rows of blocks, and PLANES says whether
//   it takes both their real and their imaginary parts.
// - Otherwise a warp takes two rows of COLUMN_BLOCKS blocks.
// A block's TEAMS take panels in turn and meet at the end. Copies run RAW_STAGES panels ahead.
#include "correlate_panel.cuh"

constexpr int THREADS = 32 * TEAM * TEAMS, PANEL_BYTES = ROWS * 128, STAGE_BYTES = (SIDE == 1 ? 1 : 2) * PANEL_BYTES;

DEVICE void sync_team(int team) {
  if constexpr (TEAM == 1) __syncwarp();
  else sync_threads<32 * TEAM>(1 + team);
}

struct WarpSums {
  int set = 0, row = 0, column = 0;
  bool imaginary = false;  // Which plane, if it has one.
  int sums[PLANES][SLOTS][4] = {};

  DEVICE explicit WarpSums(int warp) {
    constexpr int ACROSS = ceil_div(WIDTH, 16 * COLUMN_BLOCKS);
    if (SIDE > 1) row = warp / ACROSS * 32, column = warp % ACROSS * 16 * COLUMN_BLOCKS;
    else if (PLANES == 1) set = warp / 2, imaginary = warp % 2;
  }

  DEVICE void add_panel(u32 rows, u32 columns) {
    with_rows<ROW_SETS>([&]<u32 MASK> {
#pragma unroll(UNROLL)
      for (int step = 0; step < 4; ++step) {
        u32 a[PLANES][BLOCKS][4];
#pragma unroll
        for (int m = 0; m < BLOCKS; ++m)
          if (MASK >> m & 1) load_rows(a[0][m], rows, row + 16 * m, step);
        if (PLANES == 2 || imaginary)
#pragma unroll
          for (int e = 0; e < 4 * BLOCKS; ++e)
            if (MASK >> e / 4 & 1) a[PLANES - 1][e / 4][e % 4] = rotated(a[0][e / 4][e % 4]);
        u32 b[4];  // Loading them apart from the rows is cheaper than reordering registers.
        each_slot<MASK>([&](int m, int n, int slot, bool new_columns) {
          if (new_columns) load_columns(b, columns, column + 8 * n, step);
#pragma unroll
          for (int plane = 0; plane < PLANES; ++plane) mma_s8(sums[plane][slot], a[plane][m], b[n % 2 * 2], b[n % 2 * 2 + 1]);
        });
      }
    });
  }

  DEVICE void add_to(Visibilities& tile) const {
    const int lane = threadIdx.x % 32;
    with_rows<ROW_SETS>([&]<u32 MASK> {
      each_slot<MASK>([&](int m, int n, int slot, bool) {
#pragma unroll
        for (int e = 0; e < 4 * PLANES; ++e) {
          const int i = row + 16 * m + e / 2 % 2 * 8 + lane / 4, j = column + 8 * n + lane % 4 * 2 + e % 2;
          if (!tile.holds(i, j)) continue;
          int& total = tile.at(e >= 4 || imaginary, i, j);
          if (TEAMS == 1) total = sums[e / 4][slot][e % 4];
          else atomicAdd(&total, sums[e / 4][slot][e % 4]);
        }
      });
    });
  }

 private:
  static constexpr int BLOCKS = SIDE == 1 ? COLUMN_BLOCKS : 2;

  // Calls `visit` with this warp's mask as a constant.
  template <u32... MASKS>
  DEVICE void with_rows(auto&& visit) const {
    int index = 0;
    ((sizeof...(MASKS) == 1 || set == index++ ? visit.template operator()<MASKS>() : void()), ...);
  }

  // Visits the rows 16 m on and columns 8 n on of each of the warp's 16 x 8 products, a block of columns at a time.
  template <u32 MASK>
  static DEVICE void each_slot(auto&& visit) {
    int slot = 0;
#pragma unroll
    for (int block = 0; block < COLUMN_BLOCKS; ++block) {
      const int first = slot;
#pragma unroll
      for (int e = 0; e < 2 * BLOCKS; ++e) {
        const int m = e / 2, n = 2 * block + e % 2;
        if (MASK >> m & 1 && (SIDE > 1 || (block <= m && 8 * n < WIDTH))) visit(m, n, slot, slot == first), ++slot;
      }
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, RESIDENT) void kernel(
    const char* __restrict__ voltages, int2* __restrict__ result, const __grid_constant__ Batch) {
  extern __shared__ __align__(128) int memory[];
  __shared__ int column_sums[WIDTH];
  const Work work;
  const int team = warp_index() / TEAM, warp = warp_index() % TEAM, panels = count_panels(work);
  const u32 raw = shared_address(memory) + team * (RAW_STAGES + READY_STAGES) * STAGE_BYTES;
  WarpSums mine(warp);
  PanelLoader<TEAM, false> rows(voltages, work, work.first_row, warp);
  PanelLoader<TEAM, true> columns(voltages, work, work.first_column, warp);

#pragma unroll 1
  for (int panel = team - RAW_STAGES * TEAMS, stage = 0, turn = 0; panel < panels; panel += TEAMS) {
    const u32 from = raw + stage * STAGE_BYTES, to = raw + (RAW_STAGES + turn) * STAGE_BYTES;
    if (panel >= 0) {
      copy_wait<RAW_STAGES - 1>();
      if (READY_STAGES == 1) sync_team(team);
      else __syncwarp();
      rows.transpose(from, to);
      if (!work.diagonal()) columns.transpose(from + PANEL_BYTES, to + PANEL_BYTES);
      __syncwarp();
    }
    if (const int later = panel + RAW_STAGES * TEAMS; later < panels) {
      rows.fetch(later, from);
      if (!work.diagonal()) columns.fetch(later, from + PANEL_BYTES);
    }
    copy_commit();
    if (panel >= 0) {
      sync_team(team);
      if (!work.diagonal() || mine.column < mine.row + 32) mine.add_panel(to, work.diagonal() ? to : to + PANEL_BYTES);
    }
    stage = stage + 1 == RAW_STAGES ? 0 : stage + 1, turn ^= READY_STAGES - 1;
  }

  Visibilities& tile = *reinterpret_cast<Visibilities*>(memory);
  if (SIDE > 1)
    for (int j = threadIdx.x; j < WIDTH; j += THREADS) column_sums[j] = 0;
  __syncthreads();
  if (TEAMS > 1) {
    for (int e = threadIdx.x; e < sizeof(tile) / 4; e += THREADS) memory[e] = 0;
    __syncthreads();
  }
  mine.add_to(tile);
  if (!work.diagonal()) columns.add_sums(column_sums);
  __syncthreads();
  tile.store<THREADS>(work, column_sums, result);
}
