// dx, dscale and dbias, from dy + dy2 gated by a ReLU's sign. With IS_INVERTED, `x` holds the
// forward pass's output.
#include "sweep.cuh"

struct Job {
  In x, dy, dy2, y, mask;
  Out dx, gated;
  Vector scale, bias, stats, given_sums, dscale, dbias, sums;
  double eps, slope, inverse_slope;
};

// xhat = (input - center) * unit.
struct Channel {
  double center, unit, gain, bias;

  INLINE Channel(const Tiling& t, const Job& job, Index c) {
    double scale = job.scale.read(c, 1);
    double r = inverse_deviation(job.stats.read(t.channels + c, 1), job.eps);
    gain = scale * r, bias = job.bias.read(c);
    center = IS_INVERTED ? bias : job.stats.read(c);
    unit = IS_INVERTED ? 1 / scale : r;
  }
  INLINE Affine forward() const { return {split(center), (Real)gain, (Real)bias}; }
};

struct Coefficients {
  Affine forward;
  Split mean_dy;
  Real pull;
};

struct Packs {
  Pack x, dy, dy2, y, mask;

  INLINE Real input(const Job& job, int lane) const {
    return IS_INVERTED && x[lane] <= 0 ? x[lane] * (Real)job.inverse_slope : x[lane];
  }
  INLINE Real gradient(const Job& job, int lane, const Affine& forward) const {
    Real value = HAS_DY2 ? dy[lane] + dy2[lane] : dy[lane], slope = job.slope;
    if (!HAS_RELU) return value;
    Real sign = IS_INVERTED ? x[lane] : HAS_Y ? y[lane] : forward(x[lane]);
    return sign > 0 ? value : slope != 0 ? value * slope : 0;
  }
};

INLINE Packs fetch(const Job& job, Index at, bool reads_x, bool reads_mask) {
  return {
      reads_x ? load(job.x, at) : Pack(),
      load(job.dy, at),
      HAS_DY2 ? load(job.dy2, at) : Pack(),
      HAS_Y ? load(job.y, at) : Pack(),
      reads_mask ? load(job.mask, at) : Pack(),
  };
}

KERNEL reduce(const Tiling t, const Job job) {
  double center[WIDTH];
  Affine forward[WIDTH];
  EACH_LANE {
    Channel channel(t, job, channel_of(t, lane));
    center[lane] = channel.center, forward[lane] = channel.forward();
  }
  Sums<2> sums;
  auto fetcher = [&](Index at) { return fetch(job, at, true, false); };
  each_pack<sizeof(Element) == 2 ? 4 : 2>(t, fetcher, [&](Index at, const Packs& in) {
    Pack gated;
    EACH_LANE {
      Real dy = in.gradient(job, lane, forward[lane]);
      gated.set(lane, dy);
      if (HAS_MASK && dy == 0) continue;  // padding may hold NaN
      sums.of(lane)[0] += dy;
      sums.of(lane)[1] += dy * (in.input(job, lane) - center[lane]);
    }
    if (HAS_GATED) store(job.gated, at, gated);
  });
  sums.save(t);
}

KERNEL finish(const Tiling t, const Job job) {
  double sum[2];
  if (!gather(t, sum)) return;
  Index c = blockIdx.x;
  Channel channel(t, job, c);
  sum[1] = scaled(sum[1], channel.unit);
  job.dbias.write(c, sum[0]);
  job.dscale.write(c, sum[1]);
  double count = at_least_one(job.stats.read(2 * t.channels + c)), mean[2];
  UNROLLED for (int s = 0; s < 2; ++s) {
    mean[s] = job.given_sums.read(s * t.channels + c, sum[s]) / count;
    job.sums.write(s * t.channels + c, sum[s]);
  }
  coefficients<Coefficients>(t, c) = {
      channel.forward(), split(mean[0]), (Real)(mean[1] * channel.unit)};
}

KERNEL apply(const Tiling t, const Job job) {
  Coefficients each[WIDTH];
  EACH_LANE each[lane] = coefficients<Coefficients>(t, channel_of(t, lane));
  auto fetcher = [&](Index at) {
    return fetch(job, at, IS_TRAINING || HAS_RELU, IS_TRAINING && HAS_MASK);
  };
  each_pack<sizeof(Element) == 2 ? 4 : 2>(t, fetcher, [&](Index at, const Packs& in) {
    Pack dx;
    EACH_LANE {
      const Coefficients& k = each[lane];
      Real value = in.gradient(job, lane, k.forward);
      if (IS_TRAINING && !(HAS_MASK && in.mask[lane] == 0))
        value = k.mean_dy.from(value) - k.forward.center.from(in.input(job, lane)) * k.pull;
      dx.set(lane, value * k.forward.gain);
    }
    store(job.dx, at, dx);
  });
}
