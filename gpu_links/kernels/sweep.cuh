// How the threads of a rendered program cover its loops. render.py defines OPERANDS, BATCH_LOOPS,
// OUTER_LOOPS, PLANES and WIDTH before this, and the program's phases after it.
//
// A thread moves packs of WIDTH elements. With PLANES a pack lies in one channel; without, each of
// its lanes has a channel of its own. A slot is the channel or channels of a pack. Each slot has a
// team of threads in each of `parts` blocks. No atomics, so results are repeatable.
#include "common.cuh"

struct Loop {
  Index size, strides[OPERANDS];
};

struct Job {
  Index first_block, groups, parts, team;  // a group is the slots of one block
  char *scratch, *addresses[OPERANDS];
  Loop batch[BATCH_LOOPS], outer[OUTER_LOOPS], rows, channels, inner;
};

#define EACH(lane, count) UNROLLED for (int lane = 0; lane < count; ++lane)

template <int COUNT>
INLINE Index size_of(const Loop (&loops)[COUNT]) {
  Index size = 1;
  EACH(i, COUNT) size *= loops[i].size;
  return size;
}

template <int COUNT>
INLINE Index offset_in(const Loop (&loops)[COUNT], Index flat, int operand) {
  Index offset = 0;
  UNROLLED for (int i = COUNT - 1; i > 0; flat /= loops[i--].size)
    offset += flat % loops[i].size * loops[i].strides[operand];
  return offset + flat * loops[0].strides[operand];
}

// The last of the jobs that starts at or before this block.
INLINE const Job& job_of_block(const Job* jobs, Index count) {
  Index low = 0, high = count;
  while (high - low > 1) {
    Index middle = (low + high) / 2;
    (jobs[middle].first_block <= blockIdx.x ? low : high) = middle;
  }
  return jobs[low];
}

template <class T>
struct alignas(sizeof(T) * WIDTH < 16 ? sizeof(T) * WIDTH : 16) Pack {
  T lanes[WIDTH];
};

template <int BYTES> struct Words { uint4 all; };
template <> struct Words<8> { uint2 all; };
template <> struct Words<4> { unsigned all; };
template <> struct Words<2> { unsigned short all; };
template <> struct Words<1> { unsigned char all; };

enum Access { DENSE, SAME, STRIDED };

struct Position {
  Index outer, row, column;
};

#define CHANNELS (PLANES ? 1 : WIDTH)  // in a slot

// A word for each thread. All reductions use the same ones, since a block may have only 48 KiB.
INLINE uint64* shared_words() {
  __shared__ uint64 words[THREADS];
  return words;
}

struct Thread {
  const Job& job;
  unsigned team, member, gap;  // the gap is between neighbours in a team
  Index part, batch, channel, channel_count;
  bool idle;  // beyond the last slot. It still has to meet its block's barriers.

  INLINE Thread(const Job& job) : job(job), team(job.team) {
    unsigned block = blockIdx.x - job.first_block, groups = job.groups, slots = THREADS / team;
    member = PLANES ? threadIdx.x % team : threadIdx.x / slots, gap = PLANES ? 1 : slots;
    part = block / groups, channel_count = size_of(job.batch) * job.channels.size;
    Index slot = (Index)(block % groups) * slots + (PLANES ? threadIdx.x / team : threadIdx.x % slots);
    idle = slot * CHANNELS >= channel_count;
    Index first = idle ? 0 : slot * CHANNELS;
    batch = first / job.channels.size, channel = first % job.channels.size;
  }

  INLINE bool leads() const { return member == 0 && !idle; }

  INLINE char* address(int operand, int lane) const {
    Index offset = (channel + lane) * job.channels.strides[operand];
    return job.addresses[operand] + offset_in(job.batch, batch, operand) + offset;
  }

  // An operand's value for a channel, or its first element there.
  template <class T> INLINE T& of_channel(int operand, int lane) const {
    return *(T*)address(operand, lane);
  }

  // The scratch has rows with 8 bytes for each channel: one row for each value that is saved, and
  // one for each reduction and part.
  template <class T> INLINE T& kept(Index row, int lane) const {
    return *(T*)(job.scratch + 8 * (row * channel_count + batch * job.channels.size + channel + lane));
  }

  INLINE char* address(int operand, const Position& at) const {
    Index offset = at.row * job.rows.strides[operand] + at.column * WIDTH * job.inner.strides[operand];
    return address(operand, 0) + offset_in(job.outer, at.outer, operand) + offset;
  }

  template <Access ACCESS> INLINE Index stride(int operand) const {
    return ACCESS == SAME ? 0 : (PLANES ? job.inner : job.channels).strides[operand];
  }

  template <class T, Access ACCESS>
  INLINE Pack<T> load(int operand, const Position& at) const {
    const char* start = address(operand, at);
    Pack<T> pack;
    if (ACCESS == DENSE) pack = *(const Pack<T>*)start;
    else EACH(lane, WIDTH) pack.lanes[lane] = *(const T*)(start + lane * stride<ACCESS>(operand));
    return pack;
  }

  template <class T, Access ACCESS>
  INLINE void store(int operand, const Position& at, const Pack<T>& pack) const {
    char* start = address(operand, at);
    if (ACCESS == DENSE) {
      // By way of an intrinsic, or the compiler splits some of these stores into one for each lane.
      constexpr int COUNT = (sizeof pack + 15) / 16;
      Words<sizeof pack> words[COUNT];
      memcpy(words, &pack, sizeof pack);
      EACH(i, COUNT) __stwb((decltype(words[0].all)*)start + i, words[i].all);
    } else {
      EACH(lane, WIDTH) *(T*)(start + lane * stride<ACCESS>(operand)) = pack.lanes[lane];
    }
  }

  // Calls use(at, fetch(at)) for each of this thread's packs, without a division for each. An
  // output may be an input's own memory, so the compiler cannot move loads ahead of stores: DEPTH
  // fetches are started together here, to hide latency.
  template <int DEPTH, class Fetch, class Use>
  INLINE void each_pack(Fetch fetch, Use use) const {
    Index columns = PLANES ? job.inner.size / WIDTH : 1, rows = job.rows.size, end = size_of(job.outer);
    if (idle || !rows) return;
    auto split = [&](Index flat) {
      return Position{flat / columns / rows, flat / columns % rows, flat % columns};
    };
    Position next = split(part * team + member), step = split(job.parts * team);
    while (next.outer < end) {
      Position at[DEPTH];
      decltype(fetch(next)) fetched[DEPTH];
      EACH(k, DEPTH) {
        at[k] = next;
        if (next.outer < end) fetched[k] = fetch(next);
        next = {next.outer + step.outer, next.row + step.row, next.column + step.column};
        if (next.column >= columns) next.column -= columns, ++next.row;
        if (next.row >= rows) next.row -= rows, ++next.outer;
      }
      EACH(k, DEPTH) if (at[k].outer < end) use(at[k], fetched[k]);
    }
  }

  // Joins the values of a team, whose first member gets the result. The whole block must call it.
  template <class T, T (*JOIN)(T, T)>
  INLINE void fold(T& value) const {
    uint64* own = shared_words() + threadIdx.x;
    for (unsigned half = team / 2; half; half /= 2) {
      if (member >= half && member < 2 * half) *(T*)own = value;
      __syncthreads();
      if (member < half) value = JOIN(value, *(T*)(own + half * gap));
    }
    __syncthreads();  // the next fold writes there again
  }
};
