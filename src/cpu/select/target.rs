//! Which ranks a median or quantile needs, and how their values become the result.

use crate::problem::{Places, Rounding, Target};

/// A result lies `weight` of the way from the value of rank `low` to that of rank `high`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Position {
    pub low: usize,
    pub high: usize,
    weight: f64,
    midpoint: bool,
}

impl Position {
    #[inline]
    pub fn exactly(rank: usize) -> Self {
        Self { low: rank, high: rank, weight: 0.0, midpoint: false }
    }

    /// The position of result `t` among `m` values, where `m` is not 0.
    #[inline]
    pub fn new(target: &Target, t: usize, m: usize) -> Self {
        let exactly = Self::exactly;
        let quantiles = match target {
            Target::LowerMedian => return exactly((m - 1) / 2),
            Target::Rank(rank) => return exactly(*rank as usize),
            Target::MeanMedian => return Self { low: (m - 1) / 2, high: m / 2, weight: 0.5, midpoint: true },
            Target::Quantiles(quantiles) => quantiles,
        };
        let (q, (places, rounding)) = (quantiles.host[t], quantiles.interpolation.rule());
        let origin = usize::from(!matches!(places, Places::FromZero));
        let last = m - 1 + origin;
        let product =
            if quantiles.single_precision { f64::from(q as f32 * last as f32) } else { q * last as f64 };
        let place = match places {
            Places::FromZero => product,
            Places::FromOne { alpha, slope } => (product + (alpha + q * slope)).clamp(1.0, m as f64),
            Places::Averaged => ((product.floor() + product.ceil() + 1.0) / 2.0).clamp(1.0, m as f64),
        };
        let weight = place - (place as usize) as f64;
        let low = place as usize - origin;
        let high = low + usize::from(weight > 0.0);
        match rounding {
            Rounding::Lower => exactly(low),
            Rounding::Higher => exactly(high),
            Rounding::Nearest => exactly(place.round_ties_even() as usize - origin),
            rule => Self { low, high, weight, midpoint: rule == Rounding::Midpoint },
        }
    }

    /// The derivative of the result by the value of rank `high`.
    pub fn upper_share(&self) -> f64 {
        if self.midpoint && self.high > self.low { 0.5 } else { self.weight }
    }

    /// The result, given the values of the two ranks, by the steps in [`crate::problem::Quantiles`].
    #[inline]
    pub fn interpolate(&self, a: f64, b: f64) -> f64 {
        let w = self.weight;
        if w == 0.0 || a == b {
            a
        } else if a.is_infinite() || b.is_infinite() {
            a + b
        } else if self.midpoint {
            if (a + b).is_finite() { (a + b) / 2.0 } else { a / 2.0 + b / 2.0 }
        } else if !(b - a).is_finite() {
            a * (1.0 - w) + b * w
        } else if w < 0.5 {
            a + (b - a) * w
        } else {
            b - (b - a) * (1.0 - w)
        }
    }
}
