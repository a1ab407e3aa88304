// Visibilities on mma.sync, for every GPU from Ampere on. Layouts and the complex product: correlate.cuh.
//
// A TEAM of warps covers the tile, 32 x 32 visibilities each, and skips what lies above the diagonal or past the last
// input. Small arrays need few warps, so a block holds several TEAMS, which take panels in turn and meet at the end.
// Copies run RAW_STAGES panels ahead, which keeps memory busy: up to 64 inputs, that is all that matters.
#include "correlate_panel.cuh"

constexpr int THREADS = 32 * TEAM * TEAMS, PANEL_BYTES = ROWS * 128, STAGE_BYTES = (SIDE == 1 ? 1 : 2) * PANEL_BYTES;

DEVICE void sync_team(int team) {
  if constexpr (TEAM == 1) __syncwarp();
  else sync_threads<32 * TEAM>(1 + team);
}

struct WarpTile {
  int row, column;
  int re[2][4][4] = {}, im[2][4][4] = {};

  // Whether the 16 x 8 block (m, n) holds visibilities that the tile needs.
  template <bool TRIANGLE>
  DEVICE bool needs(int m, int n) const {
    if (TRIANGLE && n / 2 > m) return false;
    if (WIDTH <= 32) return 16 * m < WIDTH && 8 * n < WIDTH;
    return m == 0 || WIDTH % 32 == 0 || WIDTH % 32 > 16 || row + 16 < WIDTH;
  }

  template <bool TRIANGLE>
  DEVICE void add(u32 rows, u32 columns) {
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      u32 a[2][4], b[2][4];
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        if (needs<TRIANGLE>(m, 0)) load_rows(a[m], rows, row + 16 * m, step);
        if (!TRIANGLE) load_rows(b[m], columns, column + 16 * m, step);
      }
#pragma unroll
      for (int m = 0; m < 2; ++m) {
        const u32 turned[4] = {rotated(a[m][0]), rotated(a[m][1]), rotated(a[m][2]), rotated(a[m][3])};
#pragma unroll
        for (int n = 0; n < 4; ++n) {
          if (!needs<TRIANGLE>(m, n)) continue;
          const u32(&other)[4] = TRIANGLE ? a[n / 2] : b[n / 2];
          mma_s8(re[m][n], a[m], other[n % 2], other[n % 2 + 2]);
          mma_s8(im[m][n], turned, other[n % 2], other[n % 2 + 2]);
        }
      }
    }
  }

  DEVICE void add_to(Visibilities& tile) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int e = 0; e < 32; ++e) {
      const int m = e / 16, n = e / 4 % 4, r = e % 4;
      if (!needs<WIDTH <= 32>(m, n)) continue;
      const int i = row + 16 * m + r / 2 * 8 + lane / 4, j = column + 8 * n + lane % 4 * 2 + r % 2;
      if (WIDTH % 32 && (i >= WIDTH || j >= WIDTH)) continue;
      if (TEAMS == 1) tile.re[i][j] = re[m][n][r], tile.im[i][j] = im[m][n][r];
      else atomicAdd(&tile.re[i][j], re[m][n][r]), atomicAdd(&tile.im[i][j], im[m][n][r]);
    }
  }
};

extern "C" __global__ __launch_bounds__(THREADS, TEAM * TEAMS <= 8 && SIDE == 1 ? 16 / (TEAM * TEAMS) : 1) void kernel(
    const char* __restrict__ voltages, int2* __restrict__ result, const __grid_constant__ Batch) {
  extern __shared__ __align__(128) int memory[];
  __shared__ int column_sums[WIDTH];
  const Work work;
  const int team = warp_index() / TEAM, warp = warp_index() % TEAM;
  const u32 raw = shared_address(memory) + team * (RAW_STAGES + READY_STAGES) * STAGE_BYTES;
  const u32 ready = raw + RAW_STAGES * STAGE_BYTES;

  WarpTile mine;
  if constexpr (SIDE == 1) {
    int row = 0, column = warp;
    while (TEAM > 1 && column > row) column -= ++row;
    mine.row = 32 * row, mine.column = TEAM > 1 ? 32 * column : 0;
  } else {
    mine.row = warp / ceil_div(WIDTH, 32) * 32, mine.column = warp % ceil_div(WIDTH, 32) * 32;
  }

  PanelLoader<TEAM, false> rows(voltages, work, work.first_row, warp);
  PanelLoader<TEAM, true> columns(voltages, work, work.first_column, warp);
  const int panels = count_panels(work);
  auto fetch = [&](int panel, int stage) {
    if (panel < panels) {
      rows.fetch(panel, raw + stage * STAGE_BYTES);
      if (!work.diagonal()) columns.fetch(panel, raw + stage * STAGE_BYTES + PANEL_BYTES);
    }
    copy_commit();
  };
#pragma unroll 1
  for (int stage = 0; stage < RAW_STAGES; ++stage) fetch(team + stage * TEAMS, stage);

#pragma unroll 1
  for (int panel = team, stage = 0, turn = 0; panel < panels; panel += TEAMS) {
    const u32 from = raw + stage * STAGE_BYTES, to = ready + turn * STAGE_BYTES;
    copy_wait<RAW_STAGES - 1>();
    if (READY_STAGES == 1) sync_team(team);
    else __syncwarp();
    rows.transpose(from, to);
    if (!work.diagonal()) columns.transpose(from + PANEL_BYTES, to + PANEL_BYTES);
    __syncwarp();
    fetch(panel + RAW_STAGES * TEAMS, stage);
    sync_team(team);
    if (!work.diagonal() || mine.row > mine.column) mine.add<false>(to, work.diagonal() ? to : to + PANEL_BYTES);
    else if (mine.row == mine.column) mine.add<true>(to, to);
    stage = stage + 1 == RAW_STAGES ? 0 : stage + 1, turn = (turn + 1) % READY_STAGES;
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
