// Every parameter's update in one launch. Slots are Real, also for half-precision parameters.
#include "common.cuh"

struct Job {
  Indices table;
  Doubles rate, steps, new_steps;
  Index kind, count, chunk;
  double l2reg, beta1, beta2, eps, weight_decay;
};

enum { SGD, MOMENTUM, NESTEROV, ADAGRAD, ADAM, AMSGRAD };

// A row of the table. The new arrays may be the old ones.
struct Parameter {
  Index first_block, size;
  In grad, value;
  Out new_value;
  struct { Reals before, after; } slots[3];
};

KERNEL update(const Job job) {
  const Parameter* table = (const Parameter*)job.table;
  Index low = 0, high = job.count;  // finds the last row that starts at or before this block
  while (high - low > 1) {
    Index middle = (low + high) / 2;
    if (table[middle].first_block <= blockIdx.x) low = middle;
    else high = middle;
  }
  const Parameter row = table[low];
  Real rate = *job.rate, l2reg = job.l2reg, eps = job.eps, decay = job.weight_decay;
  Real beta1 = job.beta1, beta2 = job.beta2, rest1 = 1 - job.beta1, rest2 = 1 - job.beta2;
  __shared__ Real unbias[2];
  if (job.steps && threadIdx.x < 2)
    unbias[threadIdx.x] = 1 / (1 - pow(threadIdx.x ? job.beta2 : job.beta1, *job.steps + 1));
  __syncthreads();

  Index start = (blockIdx.x - row.first_block) * job.chunk;
  for (Index i = start + threadIdx.x; i < start + job.chunk && i < row.size; i += THREADS) {
    Real p = widen(row.value[i]), g = widen(row.grad[i]);
    if (l2reg != 0) g += l2reg * p;
    if (job.kind == SGD) {
      p -= rate * g;
    } else if (job.kind == MOMENTUM) {
      p += row.slots[0].after[i] = beta1 * row.slots[0].before[i] - rate * g;
    } else if (job.kind == NESTEROV) {
      Real v = row.slots[0].after[i] = beta1 * (row.slots[0].before[i] - rate * g);
      p += v - rate * g;
    } else if (job.kind == ADAGRAD) {
      Real squares = row.slots[0].after[i] = row.slots[0].before[i] + g * g;
      p -= rate * g / (sqrt(squares) + eps);
    } else {
      Real m = beta1 * row.slots[0].before[i] + rest1 * g;
      Real v = beta2 * row.slots[1].before[i] + rest2 * g * g;
      row.slots[0].after[i] = m, row.slots[1].after[i] = v;
      if (job.kind == AMSGRAD) {
        Real highest = row.slots[2].before[i];
        row.slots[2].after[i] = v = highest > v ? highest : v;
      }
      p -= rate * (m * unbias[0] / (sqrt(v * unbias[1]) + eps) + decay * p);
    }
    put(row.new_value[i], p);
  }
}

// A launch of its own, since every block above reads the count that this may overwrite.
KERNEL count_step(const Job job) { *job.new_steps = *job.steps + 1; }
