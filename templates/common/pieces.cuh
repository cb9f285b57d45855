// ---- Split-K and stream-K: which ranges of K this CTA computes. Plain C++, so the tests also run it on the host.

// The tiles after `whole_tiles` have their steps laid end to end and cut into `parts` equal parts.
// Split-K is the case where the cuts fall on every tile's ends. No part is longer than a tile, or empty.
struct Cuts {
  const Arguments& arguments;

  DEVICE u64 steps() const { return (u32(arguments.k()) + TILE_K - 1) / TILE_K; }
  DEVICE u64 total() const { return (arguments.tiles - arguments.whole_tiles) * steps(); }
  DEVICE u64 start_of(u64 part) const { return part * total() / arguments.parts; }
  DEVICE u32 part_at(u64 step) const { return ((step + 1) * arguments.parts - 1) / total(); }

  // Along the line of steps, each new piece begins a new part or a new tile, so no two share a slot.
  DEVICE static u32 slot_of(u32 part, u32 shared_tile) { return part + shared_tile; }
};

// A CTA's turns: whole tiles first, then parts, each of which is a piece of one tile or of two.
class Pieces {
 public:
  static constexpr u32 NO_SLOT = ~0u;

  DEVICE Pieces(const Arguments& arguments, u32 cta, u32 ctas) : arguments_(arguments), unit_(cta), stride_(ctas) {}

  // `slot` is where in the workspace the piece's sums belong, or NO_SLOT for a whole tile's.
  DEVICE bool next(Work& work, u32& slot) {
    if (unit_ >= arguments_.whole_tiles + arguments_.parts) return false;
    if (!SHARES_K || unit_ < arguments_.whole_tiles) {
      work = tile(unit_), slot = NO_SLOT, unit_ += stride_;
      return true;
    }
    const Cuts cuts = {arguments_};
    const u32 part = unit_ - arguments_.whole_tiles;
    const u64 start = cuts.start_of(part), end = cuts.start_of(part + 1);
    const u32 shared_tile = start / cuts.steps() + second_piece_;
    const u64 origin = shared_tile * cuts.steps();
    work = tile(arguments_.whole_tiles + shared_tile), slot = Cuts::slot_of(part, shared_tile);
    if (!second_piece_) work.first_step = start - origin;
    second_piece_ = end - origin > cuts.steps();
    if (!second_piece_) work.end_step = end - origin, unit_ += stride_;
    return true;
  }

 private:
  DEVICE Work tile(u32 index) const { return Scheduler(arguments_, {}, index, 0).work(); }

  const Arguments& arguments_;
  u32 unit_;
  const u32 stride_;
  bool second_piece_ = false;
};
