//! Top-k and the median family.

use super::{DType, Rows};

/// Result `j` of row `r` goes to element `(r / inner * k + j) * inner + r % inner` of the outputs.
#[derive(Clone, Debug)]
pub struct TopK {
    pub rows: Rows,
    pub k: u64,
    /// The product of the extents after the axis.
    pub inner: u64,
    pub smallest: bool,
    pub sorted: bool,
    pub by_magnitude: bool,
    /// One length for each row, to be clamped to `0..=n`.
    pub lengths: usize,
    pub length_dtype: DType,
    pub values: usize,
    pub indices: usize,
    pub index_dtype: DType,
}

/// Result `t` of row `r` goes to element `t * rows.count() + r` of the outputs. No row is empty.
#[derive(Clone, Debug)]
pub struct Select {
    pub rows: Rows,
    pub target: Target,
    pub nan: NanRule,
    pub values: usize,
    /// Whether a target that interpolates gives float64 for floats too.
    pub values_f64: bool,
    /// The lowest index that holds each value. Only for a target that does not interpolate.
    pub indices: usize,
    pub index_dtype: DType,
}

impl Select {
    pub fn value_dtype(&self) -> DType {
        let widens = self.values_f64 || !self.rows.dtype.is_float();
        if self.target.interpolates() && widens { DType::F64 } else { self.rows.dtype }
    }

    pub fn neighbours(&self) -> Option<Neighbours> {
        match &self.target {
            Target::Quantiles(quantiles) => quantiles.neighbours,
            _ => None,
        }
    }

    pub fn weights(&self) -> Option<&Weights> {
        match &self.target {
            Target::Quantiles(quantiles) => quantiles.weights.as_deref(),
            _ => None,
        }
    }

    /// The bytes of output for each result, apart from the index of a median or a k-th value.
    pub fn result_bytes(&self) -> u64 {
        self.value_dtype().size() + if self.neighbours().is_some() { 32 } else { 0 }
    }
}

/// Which ranks are wanted among the `m` values that take part, counted from 0.
#[derive(Clone, Debug)]
pub enum Target {
    /// Rank `(m - 1) / 2`.
    LowerMedian,
    /// The midpoint of ranks `(m - 1) / 2` and `m / 2`.
    MeanMedian,
    Rank(u64),
    Quantiles(Quantiles),
}

impl Target {
    /// Results for each row.
    pub fn count(&self) -> u64 {
        match self {
            Self::Quantiles(quantiles) => quantiles.count,
            _ => 1,
        }
    }

    /// Whether the result is computed in float64, and is not simply an element.
    pub fn interpolates(&self) -> bool {
        matches!(self, Self::MeanMedian | Self::Quantiles(Quantiles { gives_elements: false, .. }))
    }
}

/// [`Places`] gives the position of `q`. Both back ends turn it into a value by the same steps, without
/// fused multiply-adds. With `a` and `b` the values at its floor and ceiling as float64, and `w` its fraction:
///
/// - `a` if `w == 0` or `a == b`;
/// - else `a + b` if either is infinite;
/// - else, for the midpoint, `(a + b) / 2`, or `a / 2 + b / 2` where that sum overflows;
/// - else `a + (b - a) * w` if `w < 0.5` and `b - (b - a) * (1 - w)` if not, or `a * (1 - w) + b * w`
///   where that difference overflows.
///
/// The result is rounded once to its type, and a zero is then made positive.
#[derive(Clone, Debug)]
pub struct Quantiles {
    pub count: u64,
    pub on_host: bool,
    /// The q that came from host memory, all in `0..=1`. Empty if they are on the device.
    pub host: Vec<f64>,
    pub device: usize,
    pub dtype: DType,
    /// Whether the product of q and a count is that of two float32 numbers.
    pub single_precision: bool,
    pub interpolation: Interpolation,
    /// Whether a result is the element of its rank, in the input's type. Its position then has no fraction.
    pub gives_elements: bool,
    pub neighbours: Option<Neighbours>,
    /// Only for the inverted CDF, without neighbours.
    pub weights: Option<Box<Weights>>,
}

/// A weight for each value. A quantile is then the least value up to which the weights have a positive sum, whose
/// share of their total, rounded to q's type, is at least q.
///
/// Both back ends take each weight as a float64, and round it up to a whole number of its row's unit, a power of two.
/// Those numbers have exact sums of 64 bits. With `2^e <= heaviest < 2^(e + 1)` and `2^l` the row's length rounded up:
///
/// - the coarse unit is `2^(e + l - 62)`, in which no row overflows;
/// - the row's unit is less by a factor of 2 for each leading zero of its coarse total, but by `2^l` at most.
///
/// A skipped value weighs nothing. A row is bad if any weight is negative, or if another value's is infinite or NaN, or
/// if it has such values and all their weights are zero. The CPU refuses a bad row, and the GPU gives it NaN.
#[derive(Clone, Debug)]
pub struct Weights {
    /// As many and as long as the input's, with the elements in the same order.
    pub rows: Rows,
}

/// Where each quantile came from, laid out as the values are.
#[derive(Clone, Copy, Debug, Default)]
pub struct Neighbours {
    /// The int64 indices of the elements that a stable sort puts at the floors of the positions, and then of
    /// those at their ceilings. A result that is NaN has the last rank for both, or the first if NaNs are skipped.
    pub indices: usize,
    /// Their weights, as float64.
    pub weights: usize,
}

/// NumPy's methods.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Interpolation {
    Linear,
    Lower,
    Higher,
    Nearest,
    Midpoint,
    InvertedCdf,
    AveragedInvertedCdf,
    ClosestObservation,
    InterpolatedInvertedCdf,
    Hazen,
    Weibull,
    MedianUnbiased,
    NormalUnbiased,
}

impl Interpolation {
    #[inline]
    pub fn rule(self) -> (Places, Rounding) {
        // The parameters are those of Hyndman and Fan.
        let from_one = |alpha: f64, beta: f64| Places::FromOne { alpha, slope: 1.0 - alpha - beta };
        match self {
            Self::Linear => (Places::FromZero, Rounding::Linear),
            Self::Lower => (Places::FromZero, Rounding::Lower),
            Self::Higher => (Places::FromZero, Rounding::Higher),
            Self::Nearest => (Places::FromZero, Rounding::Nearest),
            Self::Midpoint => (Places::FromZero, Rounding::Midpoint),
            Self::InvertedCdf => (from_one(0.0, 1.0), Rounding::Higher),
            Self::AveragedInvertedCdf => (Places::Averaged, Rounding::Linear),
            Self::ClosestObservation => (from_one(0.0, 1.0), Rounding::Nearest),
            Self::InterpolatedInvertedCdf => (from_one(0.0, 1.0), Rounding::Linear),
            Self::Hazen => (from_one(0.5, 0.5), Rounding::Linear),
            Self::Weibull => (from_one(0.0, 0.0), Rounding::Linear),
            Self::MedianUnbiased => (from_one(1.0 / 3.0, 1.0 / 3.0), Rounding::Linear),
            Self::NormalUnbiased => (from_one(0.375, 0.375), Rounding::Linear),
        }
    }

    /// Whether every result is one of the values.
    pub fn picks_element(self) -> bool {
        !matches!(self.rule().1, Rounding::Linear | Rounding::Midpoint)
    }
}

/// Where a q lies among `m` sorted values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Places {
    /// At `q * (m - 1)`, with the least value at 0.
    FromZero,
    /// At `q * m + (alpha + q * slope)`, with the least value at 1, and clamped to `1..=m`.
    FromOne { alpha: f64, slope: f64 },
    /// Likewise, but at `q * m + 1 / 2` if that product is whole, and else at its ceiling.
    Averaged,
}

/// What becomes of a place between two values.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rounding {
    Linear,
    Lower,
    Higher,
    /// Ties go to the even place.
    Nearest,
    Midpoint,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NanRule {
    /// A NaN in the row makes the result NaN.
    Spreads,
    /// NaNs take no part. A row of nothing else gives NaN.
    Skipped,
    /// NaN is an ordinary value, above infinity.
    RanksLast,
}
