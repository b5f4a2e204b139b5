// Blends a batch's statistics into the running ones. With counters, `momentum` is unused and the
// result is the plain average of the batches.
#include "common.cuh"

struct Job {
  Vector stats, mean, var, mean_batches, var_batches;
  Vector new_mean, new_var, new_mean_batches, new_var_batches;
  Bytes skipped;
  Index channels, unbiased;
  double momentum;
};

enum { SINGLE_VALUE = 1, NOT_FINITE = 2 };

// Judged in the variable's own type, which a finite float64 can overflow.
INLINE bool fits(const Vector& variable, double value) {
  return variable.itemsize == 8 ? isfinite(value) : isfinite((float)value);
}

INLINE double blend(double old, double batch, bool counts, double weight, const Vector& batches,
                    const Vector& new_batches, Index c) {
  if (batches.data) {
    double seen = batches.read(c) + counts;
    new_batches.write(c, seen);
    weight = 1 / at_least_one(seen);
  }
  return counts ? old * (1 - weight) + batch * weight : old;
}

KERNEL update_running(const Job job) {
  Index c = thread_in_grid();
  if (c >= job.channels) return;
  double mean = job.stats.read(c), var = job.stats.read(job.channels + c);
  double count = job.stats.read(2 * job.channels + c);
  if (job.unbiased) var *= count / at_least_one(count - 1);
  bool finite = fits(job.mean, mean) && fits(job.var, var);
  job.new_mean.write(c, blend(job.mean.read(c), mean, finite && count > 0, job.momentum,
                              job.mean_batches, job.new_mean_batches, c));
  job.new_var.write(c, blend(job.var.read(c), var, finite && count > 1, job.momentum,
                             job.var_batches, job.new_var_batches, c));
  if (job.skipped) job.skipped[c] = !finite ? NOT_FINITE : count == 1 ? SINGLE_VALUE : 0;
}
