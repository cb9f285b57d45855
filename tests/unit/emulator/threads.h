// A cluster's threads as coroutines, and its asynchronous work, run in a seeded random order.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

using u32 = unsigned;
using u64 = unsigned long long;
using Queue = std::deque<std::function<void()>>;

struct Thread {
  u32 rank, index;
  ucontext_t start;
  jmp_buf resume;
  bool started = false, done = false;
  std::function<bool()> ready;

  // What the ISA's rules of ordering need to know.
  bool needs_fence_after = false, needs_fence_before = false, load_in_flight = false;
  bool touched_shared = false, issues_loads = false, waited_for_previous_kernel = false;
  u32 cluster_phase = 0;
  Queue open_stores;
  std::deque<Queue> store_groups;
};

static std::vector<Thread> threads;
static Thread* self;
static jmp_buf scheduler;
static const char* fault;
static std::mt19937 dice;
static u32 now;

static Queue tensor_cores;  // in order
static Queue in_flight;     // in any order

static void require(bool condition, const char* otherwise) {
  if (!condition) fault = otherwise, _longjmp(scheduler, 1);
}

// Always gives way, so that any thread may fall behind at any barrier.
static void wait_until(std::function<bool()> ready) {
  self->ready = ready;
  if (!_setjmp(self->resume)) _longjmp(scheduler, 1);
}

struct Meeting {
  u32 present = 0, phase = 0;

  u32 arrive(u32 expected) { return ++present == expected ? (present = 0, phase++) : phase; }
  void wait(u32 arrived_in) { wait_until([this, arrived_in] { return phase != arrived_in; }); }
  void attend(u32 expected) { wait(arrive(expected)); }
};

static void step(Thread& thread, u32 first_block) {
  self = &thread, threadIdx.x = thread.index, blockIdx.x = first_block + thread.rank;
  if (_setjmp(scheduler)) return;
  if (thread.started) _longjmp(thread.resume, 1);
  thread.started = true;
  setcontext(&thread.start);
}

static void complete(Queue& queue, size_t index) {
  const auto work = queue[index];
  queue.erase(queue.begin() + index);
  if (!_setjmp(scheduler)) work();
}

// Each warp and each queue has a pace of its own, which changes now and then.
static void run_to_the_end(u32 first_block) {
  const size_t warps = threads.size() / 32;
  std::vector<u32> slowness(warps + 2);
  for (u32 round = 0; !fault; ++round, ++now) {
    if (round % 512 == 0) std::generate(slowness.begin(), slowness.end(), [] { return 1 << dice() % 3 * 3; });
    bool stuck = tensor_cores.empty() && in_flight.empty();
    for (size_t warp = 0; warp < warps; ++warp) {
      const bool turn = dice() % slowness[warp] == 0;
      for (u32 lane = 0, order = dice() % 32; lane < 32 && !fault && (turn || stuck); ++lane) {
        Thread& thread = threads[32 * warp + (lane ^ order)];
        if (thread.done || (thread.started && !thread.ready())) continue;
        stuck = false;
        if (turn) step(thread, first_block);
      }
    }
    if (!fault && tensor_cores.size() && dice() % slowness[warps] == 0) complete(tensor_cores, 0);
    if (!fault && in_flight.size() && dice() % slowness[warps + 1] == 0) complete(in_flight, dice() % in_flight.size());
    if (stuck && std::all_of(threads.begin(), threads.end(), [](const Thread& thread) { return thread.done; })) return;
    if (stuck) fault = "deadlock";
  }
}
