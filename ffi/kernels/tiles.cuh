// The order in which blocks take the tiles of a matrix product.
#pragma once

// Tiles go down bands of BAND rows of tiles, so that those under way share their operands in the cache.
template <u32 ALL_ROWS, u32 ALL_COLUMNS, int HEIGHT, int WIDTH, u32 BAND>
struct BandedTile {
  static constexpr u32 DOWN = ceil_div(ALL_ROWS, HEIGHT), ACROSS = ceil_div(ALL_COLUMNS, WIDTH), COUNT = DOWN * ACROSS;
  u32 item;
  int row, column;

  static DEVICE BandedTile at(u32 index) {
    const u32 tile = index % COUNT, top = tile / (BAND * ACROSS) * BAND, within = tile % (BAND * ACROSS);
    const u32 band = DOWN % BAND == 0 ? BAND : min(BAND, DOWN - top);
    return {index / COUNT, int(top + within % band) * HEIGHT, int(within / band) * WIDTH};
  }
};
