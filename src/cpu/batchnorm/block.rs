//! What a kernel is given.

use super::element::Element;
use crate::problem::Activation;

/// Here x is the input times its channel's unit, and g is the gradient that passes the activation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Pass {
    /// Sums x - centre and its square.
    Moments,
    /// Sums g, and g * (x - centre).
    GradientSums,
    /// Writes the activation of (x - centre) * scale + shift + residual.
    Normalise,
    /// Writes (g - offset - (x - centre) * slope) * scale * unit, or g * scale * unit in eval.
    Gradients,
}

impl Pass {
    pub fn sums(self) -> bool {
        matches!(self, Self::Moments | Self::GradientSums)
    }
}

/// The coefficients of a part's channels, or of a block's columns. The centre is the mean as a [`Real`]. The
/// shift and the offset make up for what that rounding lost.
#[derive(Clone, Copy, Default)]
pub struct Coefficients<T> {
    pub unit: T,
    pub centre: T,
    pub scale: T,
    pub shift: T,
    pub offset: T,
    pub slope: T,
}

impl<T> Coefficients<T> {
    pub fn all(self) -> [T; 6] {
        [self.unit, self.centre, self.scale, self.shift, self.offset, self.slope]
    }

    pub fn from_all([unit, centre, scale, shift, offset, slope]: [T; 6]) -> Self {
        Self { unit, centre, scale, shift, offset, slope }
    }
}

/// Rows of one operand, `pitch` items apart. A null one is absent.
#[derive(Clone, Copy)]
pub struct Plane<T> {
    pub first: *mut T,
    pub pitch: usize,
}

impl<T> Plane<T> {
    pub const ABSENT: Self = Self { first: std::ptr::null_mut(), pitch: 0 };

    #[inline(always)]
    pub fn is_present(&self) -> bool {
        !self.first.is_null()
    }

    #[inline(always)]
    pub fn at<Item>(&self, row: usize, column: usize) -> *mut Item {
        self.first.wrapping_add(row * self.pitch + column).cast()
    }
}

/// A matrix in which each column belongs to one channel. In a block of runs each row does, and the tables and the
/// sums have an entry for each row.
///
/// Whoever makes one vouches that each present plane has `rows` rows of `width` elements, and each table
/// `width` items. Outputs may be inputs, so they are all raw pointers.
#[derive(Clone, Copy)]
pub struct Block<T: Element> {
    pub rows: usize,
    /// Whole vectors. Runs have at least one, and perhaps part of another.
    pub width: usize,
    pub input: Plane<T>,
    pub residual: Plane<T>,
    pub grad_output: Plane<T>,
    /// The output, or the input's gradient.
    pub output: Plane<T>,
    pub grad_residual: Plane<T>,
    /// A byte for each element.
    pub mask: Plane<u8>,
    /// A byte for each 16 bytes of elements.
    pub bits: Plane<u8>,
    pub tables: Coefficients<*const T::Real>,
    /// Two tables that the summing passes add to.
    pub sums: [*mut f64; 2],
    pub settings: Settings,
}

/// What is the same for all blocks of a pass.
#[derive(Clone, Copy)]
pub struct Settings {
    pub activation: Activation,
    /// Otherwise every unit is 1, and their table is not filled.
    pub has_units: bool,
    pub training: bool,
    /// Whether enough rows follow each other that later ones are worth prefetching.
    pub is_deep: bool,
}
