// y = relu((x - mean) * gain + bias + residual), with the batch's statistics or given ones.
#include "sweep.cuh"

struct Job {
  In x, mask, residual;
  Out y;
  Vector scale, bias, mean, var, count, stats;
  Doubles estimate;
  Index measures, refines;
  double eps, slope;
};

enum { DEVIATIONS, SQUARES, COUNT };

struct Packs {
  Pack x, other;
};

// Sums are taken about a value near the mean, which then cancels before it is squared: the
// channel's first value or, as padding may hold anything, the mean that an earlier round found.
INLINE double shift(const Tiling& t, const Job& job, Index channel) {
  if (HAS_MASK) return job.refines ? job.estimate[channel] : 0;
  return t.terms ? widen(job.x[channel * t.inner]) : 0;
}

KERNEL reduce(const Tiling t, const Job job) {
  double center[WIDTH];
  EACH_LANE center[lane] = shift(t, job, channel_of(t, lane));
  Sums<3> sums;
  auto fetch = [&](Index at) {
    return Packs{load(job.x, at), HAS_MASK ? load(job.mask, at) : Pack()};
  };
  each_pack<4>(t, fetch, [&](Index, const Packs& in) {
    EACH_LANE {
      if (HAS_MASK && in.other[lane] == 0) continue;
      double deviation = in.x[lane] - center[lane], *sum = sums.of(lane);
      sum[DEVIATIONS] += deviation;
      sum[SQUARES] += deviation * deviation;
      if (HAS_MASK) sum[COUNT] += 1;
    }
  });
  sums.save(t);
}

KERNEL finish(const Tiling t, const Job job) {
  double sum[3];
  if (!gather(t, sum)) return;
  Index c = blockIdx.x;
  double mean = job.mean.read(c), var = job.var.read(c, 1), count = job.count.read(c);
  if (job.measures) {
    count = HAS_MASK ? sum[COUNT] : (double)(t.outer * t.inner);
    double drift = sum[DEVIATIONS] / at_least_one(count);
    mean = shift(t, job, c) + drift;
    var = sum[SQUARES] / at_least_one(count) - drift * drift;
    if (var < 0) var = 0;
    job.estimate[c] = mean;
  }
  job.stats.write(c, mean);
  job.stats.write(t.channels + c, var);
  job.stats.write(2 * t.channels + c, count);
  double gain = job.scale.read(c, 1) * inverse_deviation(var, job.eps);
  coefficients<Affine>(t, c) = {split(mean), (Real)gain, (Real)job.bias.read(c)};
}

KERNEL apply(const Tiling t, const Job job) {
  Affine affine[WIDTH];
  EACH_LANE affine[lane] = coefficients<Affine>(t, channel_of(t, lane));
  Real slope = job.slope;
  auto fetch = [&](Index at) {
    return Packs{load(job.x, at), HAS_RESIDUAL ? load(job.residual, at) : Pack()};
  };
  each_pack<4>(t, fetch, [&](Index at, const Packs& in) {
    Pack y;
    EACH_LANE {
      Real value = affine[lane](in.x[lane]);
      if (HAS_RESIDUAL) value += in.other[lane];
      if (HAS_RELU && value <= 0) value = slope != 0 ? value * slope : 0;
      y.set(lane, value);
    }
    store(job.y, at, y);
  });
}
