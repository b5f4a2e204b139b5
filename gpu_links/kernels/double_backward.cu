// The gradients of x, scale and dy, from those of dx (u), dscale (v) and dbias (w).
// docs/batch-norm.md derives the formulas, with the same letters.
#include "sweep.cuh"

struct Job {
  In x, dy, ddx, mask;
  Out grad_x, grad_dy;
  Vector scale, stats, given_sums, ddscale, ddbias, grad_scale, sums;
  double eps;
};

enum { S1, S2, U1, U2, P, SUMS };

// grad_x = x_dy * dy + mask * (x_u * u + x_centered * centered + x_one), and grad_dy likewise.
struct Coefficients {
  Split center;
  Real x_dy, x_u, x_centered, x_one, dy_u, dy_centered, dy_one;
};

struct Packs {
  Pack x, dy, u, mask;
  INLINE bool counts(int lane) const { return !HAS_MASK || mask[lane] != 0; }
};

INLINE Packs fetch(const Job& job, Index at, bool reads_dy) {
  return {
      load(job.x, at),
      reads_dy ? load(job.dy, at) : Pack(),
      HAS_DDX ? load(job.ddx, at) : Pack(),
      HAS_MASK ? load(job.mask, at) : Pack(),
  };
}

KERNEL reduce(const Tiling t, const Job job) {
  double center[WIDTH];
  EACH_LANE center[lane] = job.stats.read(channel_of(t, lane));
  Sums<SUMS> sums;
  auto fetcher = [&](Index at) { return fetch(job, at, true); };
  each_pack<2>(t, fetcher, [&](Index, const Packs& in) {
    EACH_LANE {
      double centered = in.x[lane] - center[lane], dy = in.dy[lane], *sum = sums.of(lane);
      sum[S1] += dy;
      if (!HAS_MASK || dy != 0) sum[S2] += dy * centered;  // padding may hold NaN
      if (!HAS_DDX) continue;
      double u = in.u[lane];
      sum[P] += u * dy;
      if (in.counts(lane)) sum[U1] += u, sum[U2] += u * centered;
    }
  });
  sums.save(t);
}

KERNEL finish(const Tiling t, const Job job) {
  double own[SUMS], all[SUMS];
  if (!gather(t, own)) return;
  Index c = blockIdx.x;
  double r = inverse_deviation(job.stats.read(t.channels + c), job.eps);
  own[S2] = scaled(own[S2], r), own[U2] = scaled(own[U2], r);
  UNROLLED for (int s = 0; s < SUMS; ++s) {
    all[s] = IS_TRAINING ? job.given_sums.read(s * t.channels + c, own[s]) : 0;
    job.sums.write(s * t.channels + c, own[s]);
  }
  double share = 1 / at_least_one(job.stats.read(2 * t.channels + c));
  // The scale's gradient is this shard's own part of q, as the first-order sums are.
  double own_q = IS_TRAINING ? own[P] - (own[U1] * all[S1] + own[U2] * all[S2]) * share : own[P];
  job.grad_scale.write(c, scaled(own_q, r));
  double gain = job.scale.read(c, 1) * r, v = job.ddscale.read(c), w = job.ddbias.read(c);
  double q = all[P] - (all[U1] * all[S1] + all[U2] * all[S2]) * share;
  double alpha = v - gain * all[U2] * share, beta = -gain * all[S2] * share;
  double h1 = alpha * all[S1] + beta * all[U1], h2 = alpha * all[S2] + beta * all[U2];
  Coefficients& k = coefficients<Coefficients>(t, c);
  k.center = split(job.stats.read(c));
  k.x_dy = k.dy_centered = r * alpha;
  k.x_u = r * beta;
  k.x_centered = -r * r * (h2 + gain * q) * share;
  k.x_one = -r * h1 * share;
  k.dy_u = gain;
  k.dy_one = w - gain * all[U1] * share;
}

KERNEL apply(const Tiling t, const Job job) {
  Coefficients each[WIDTH];
  EACH_LANE each[lane] = coefficients<Coefficients>(t, channel_of(t, lane));
  auto fetcher = [&](Index at) { return fetch(job, at, HAS_GRAD_X); };
  each_pack<2>(t, fetcher, [&](Index at, const Packs& in) {
    Pack grad_x, grad_dy;
    EACH_LANE {
      const Coefficients& k = each[lane];
      Real centered = k.center.from(in.x[lane]), u = HAS_DDX ? in.u[lane] : 0;
      Real value = k.x_dy * in.dy[lane];
      if (IS_TRAINING && in.counts(lane)) value += k.x_u * u + k.x_centered * centered + k.x_one;
      grad_x.set(lane, value);
      grad_dy.set(lane, k.dy_u * u + k.dy_centered * centered + k.dy_one);
    }
    if (HAS_GRAD_X) store(job.grad_x, at, grad_x);
    if (HAS_GRAD_DY) store(job.grad_dy, at, grad_dy);
  });
}
