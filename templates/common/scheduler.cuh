// ---- The scheduler: which tiles this CTA computes. Plain C++, so the tests also run it on the host.

// One CTA's tile. It may lie wholly outside the matrix, when a cluster overhangs the edge.
struct Work {
  int group;                 // index into the batch
  int m0, n0;                // the tile's first row and column
  int first_step, end_step;  // its range of K, in units of TILE_K
  int rows;                  // rows of the output, of which those from m0 on are this tile's to write
};

// A CTA's position inside its cluster.
struct Seat { int m, n, k; };

// Clusters take turns through a list of cluster tiles, so any grid covers the problem and no cluster waits for another.
// The list walks down a band of rows before it moves one column on. The tiles in flight then form a compact patch
// whose operands fit the L2. Odd bands run backwards, to start on the columns that the band before left there.
class Scheduler {
 public:
  DEVICE Scheduler(const Arguments& arguments, Seat seat, u32 cluster, u32 clusters)
      : arguments_(arguments), seat_(seat), tile_(cluster), stride_(clusters) {}

  DEVICE bool done() const { return tile_ >= arguments_.tiles; }
  DEVICE bool on_last_tile() const { return tile_ + stride_ >= arguments_.tiles; }
  DEVICE void advance() { tile_ += stride_; }

  DEVICE Work work() const {
    u32 rest = tile_;
    const u32 group = arguments_.group_tiles.divide(rest);
    const u32 band = arguments_.band_tiles.divide(rest);
    const u32 across = (band == arguments_.last_band ? arguments_.last_band_rows : arguments_.band_rows).divide(rest);
    const u32 row = band * arguments_.band_rows.value + rest;
    const u32 column = band % 2 ? arguments_.last_column - across : across;
    const u32 steps = (u32(arguments_.k()) + TILE_K - 1) / TILE_K;
    return {int(group), int(row * CLUSTER_M + seat_.m) * TILE_M, int(column * CLUSTER_N + seat_.n) * TILE_N,
            int(steps * seat_.k / SPLIT_K), int(steps * (seat_.k + 1) / SPLIT_K), arguments_.m()};
  }

 private:
  const Arguments& arguments_;
  const Seat seat_;
  u32 tile_;
  const u32 stride_;
};
