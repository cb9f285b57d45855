// ---- Split-K and stream-K: which ranges of K this CTA computes. Plain C++, so the tests also run it on the host.

// How far a CTA has got. Its units are whole tiles first, then parts, each of which is a piece of one tile or of two.
struct Turn {
  static constexpr u32 NO_SLOT = ~0u;

  u32 next_unit;
  bool second_piece;  // whether that unit's first piece is done
  Work work;
  u32 slot;  // where in the workspace the work's sums belong, or NO_SLOT for a whole tile's
};

// The tiles after `whole_tiles` have their steps laid end to end and cut into `parts` equal parts.
// Split-K is the case where the cuts fall on every tile's ends. No part is longer than a tile, or empty.
struct Pieces {
  const Arguments& arguments;

  DEVICE Work tile(u32 index) const { return Scheduler(arguments, {}, index, 0).work(); }
  DEVICE u64 steps() const { return (u32(arguments.k()) + TILE_K - 1) / TILE_K; }
  DEVICE u64 total() const { return (arguments.tiles - arguments.whole_tiles) * steps(); }
  DEVICE u64 start_of(u64 part) const { return part * total() / arguments.parts; }
  DEVICE u32 part_at(u64 step) const { return ((step + 1) * arguments.parts - 1) / total(); }

  // Along the line of steps, each new piece begins a new part or a new tile, so no two share a slot.
  DEVICE static u32 slot_of(u32 part, u32 shared_tile) { return part + shared_tile; }

  // Moves `turn` on to its CTA's next piece of work, if there is one.
  DEVICE bool take(Turn& turn, u32 ctas) const {
    if (turn.next_unit >= arguments.whole_tiles + arguments.parts) return false;
    if (!SHARES_K || turn.next_unit < arguments.whole_tiles) {
      const Scheduler scheduler(arguments, {}, turn.next_unit, 0);
      if (scheduler.done()) return false;  // groups may have fewer tiles than the host allowed for
      turn = {turn.next_unit + ctas, false, scheduler.work(), Turn::NO_SLOT};
      return true;
    }
    const u32 part = turn.next_unit - arguments.whole_tiles;
    const u64 start = start_of(part), end = start_of(part + 1);
    const u32 shared_tile = start / steps() + turn.second_piece;
    const u64 origin = shared_tile * steps();
    turn.work = tile(arguments.whole_tiles + shared_tile);
    turn.slot = slot_of(part, shared_tile);
    if (!turn.second_piece) turn.work.first_step = start - origin;
    turn.second_piece = end - origin > steps();
    if (!turn.second_piece) turn.work.end_step = end - origin, turn.next_unit += ctas;
    return true;
  }
};
