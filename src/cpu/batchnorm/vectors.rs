//! What each pass does with one vector of a block.

use super::activation::Activate;
use super::block::{Block, Coefficients, Plane};
use super::element::{Element, LANES, Real, Vector, Wide};
use crate::problem::Activation;
use fearless_simd::f64x8;
use fearless_simd::prelude::*;
use std::slice::{from_raw_parts, from_raw_parts_mut};

/// Each loop is compiled for three sets of options, so that the usual calls do not test for the rare ones.
pub type Options = u8;
pub const PLAIN: Options = 0;
/// A mask, a residual and ReLU.
pub const FUSED: Options = 1;
/// Also the other activations, and units.
pub const GENERAL: Options = 2;

type Mask<T, S> = <Vector<T, S> as SimdBase<S>>::Mask;
/// A row and a column of the block, at which a whole vector starts. The methods that take one rely on that.
pub type Place = (usize, usize);

pub struct Kernel<T: Element, S, const OPTIONS: Options, const RUNS: bool> {
    pub simd: S,
    pub block: Block<T>,
}

impl<T: Element, S: Simd, const OPTIONS: Options, const RUNS: bool> Kernel<T, S, OPTIONS, RUNS> {
    /// The elements that one byte of a gate's bits covers.
    const PER_BYTE: usize = 16 / size_of::<T>();

    /// The elements in a wide vector: those of one or two others.
    pub const WIDE: usize = Wide::<T, S>::LEN;

    /// For [`Self::write_wide`]: the centre, the scale, the shift or the offset, and the slope.
    #[inline(always)]
    pub unsafe fn wide_coefficients<const GRADIENT: bool>(&self, (row, column): Place) -> [Wide<T, S>; 4] {
        let Coefficients { centre, scale, shift, offset, slope, .. } = self.block.tables;
        let has_slope = GRADIENT && self.block.settings.training;
        let tables = if has_slope { [centre, scale, offset, slope] } else { [centre, scale, shift, scale] };
        let mut vectors = [Wide::<T, S>::splat(self.simd, T::Real::default()); 4];
        for (vector, table) in vectors.iter_mut().zip(tables) {
            // SAFETY: the caller's place starts a wide vector, or a run.
            *vector = unsafe {
                if RUNS {
                    Wide::<T, S>::splat(self.simd, *table.add(row))
                } else {
                    Wide::<T, S>::from_slice(self.simd, from_raw_parts(table.add(column), Self::WIDE))
                }
            };
        }
        vectors
    }

    /// Stores what [`Self::results`] gives with the plain options, for a wide vector.
    #[inline(always)]
    pub unsafe fn write_wide<const GRADIENT: bool>(
        &self,
        (row, column): Place,
        coefficients: [Wide<T, S>; 4],
    ) {
        let (Block { input, grad_output, output, settings, .. }, [centre, scale, shift, slope]) =
            (self.block, coefficients);
        // SAFETY: the caller's place starts a wide vector. The inputs are read before the output is borrowed.
        unsafe {
            let centred =
                T::unpack_wide(self.simd, from_raw_parts(input.at(row, column), Self::WIDE)) - centre;
            let result = if GRADIENT {
                let g = T::unpack_wide(self.simd, from_raw_parts(grad_output.at(row, column), Self::WIDE));
                (if settings.training { g - shift - centred * slope } else { g }) * scale
            } else {
                centred * scale + shift
            };
            T::pack_wide(self.simd, result, from_raw_parts_mut(output.at(row, column), Self::WIDE));
        }
    }

    /// What a summing pass adds to its two sums.
    #[inline(always)]
    pub unsafe fn terms<const GRADIENT: bool>(&self, place: Place, centre: Vector<T, S>) -> [f64x8<S>; 2] {
        // SAFETY: the caller's place starts a vector.
        unsafe {
            let mut x = self.input(place);
            if let Some(valid) = self.valid(place) {
                x = valid.select(x, centre);
            }
            let centred = T::Real::widen::<S>(x) - T::Real::widen::<S>(centre);
            let factor = if GRADIENT { T::Real::widen::<S>(self.gradient(x, place)) } else { centred };
            [factor, factor * centred]
        }
    }

    /// What a writing pass stores: the output, or the gradients of the input and the residual. It writes the bits.
    #[inline(always)]
    pub unsafe fn results<const GRADIENT: bool>(&self, place: Place) -> [Vector<T, S>; 2] {
        let Block { tables, bits, settings, .. } = self.block;
        // SAFETY: the caller's place starts a vector.
        unsafe {
            let x = self.input(place);
            if GRADIENT {
                let g = self.gradient(x, place);
                let mut dx = g;
                if settings.training {
                    let centred = x - self.table(tables.centre, place);
                    dx = g - self.table(tables.offset, place) - centred * self.table(tables.slope, place);
                }
                return [self.masked(self.in_units(dx * self.table(tables.scale, place), place), place), g];
            }
            let y = self.masked(self.before_activation(x, place, OPTIONS >= FUSED), place);
            if OPTIONS >= FUSED && !RUNS && bits.is_present() {
                self.store_bits(place, !y.is_blocked(self.activation()).to_bitmask());
            }
            [y.activated(self.activation()), self.zero()]
        }
    }

    #[inline(always)]
    pub unsafe fn store<const GRADIENT: bool>(&self, (row, column): Place, results: [Vector<T, S>; 2]) {
        let Block { output, grad_residual, .. } = self.block;
        // SAFETY: the caller's place starts a vector.
        unsafe {
            if OPTIONS == PLAIN || !GRADIENT || output.is_present() {
                *output.at(row, column) = T::pack(self.simd, results[0]);
            }
            if OPTIONS >= FUSED && GRADIENT && grad_residual.is_present() {
                *grad_residual.at(row, column) = T::pack(self.simd, results[1]);
            }
        }
    }

    #[inline(always)]
    unsafe fn input(&self, place: Place) -> Vector<T, S> {
        // SAFETY: the caller's place starts a vector.
        unsafe { self.in_units(self.load(self.block.input, place), place) }
    }

    #[inline(always)]
    unsafe fn masked(&self, values: Vector<T, S>, place: Place) -> Vector<T, S> {
        // SAFETY: the caller's place starts a vector.
        match unsafe { self.valid(place) } {
            Some(valid) => valid.select(values, self.zero()),
            None => values,
        }
    }

    /// The block's activation, in a form that shows the compiler which ones the options leave.
    #[inline(always)]
    fn activation(&self) -> Activation {
        match (OPTIONS, self.block.settings.activation) {
            (GENERAL, activation) => activation,
            (FUSED, Activation::Relu) => Activation::Relu,
            _ => Activation::None,
        }
    }

    #[inline(always)]
    unsafe fn in_units(&self, values: Vector<T, S>, place: Place) -> Vector<T, S> {
        if OPTIONS < GENERAL || !self.block.settings.has_units {
            return values;
        }
        // SAFETY: the caller's place starts a vector.
        values * unsafe { self.table(self.block.tables.unit, place) }
    }

    /// The backward passes share this, so that they find the activation's corners where the forward did.
    #[inline(always)]
    unsafe fn before_activation(&self, x: Vector<T, S>, place: Place, may_add: bool) -> Vector<T, S> {
        let Block { residual, tables: Coefficients { centre, scale, shift, .. }, .. } = self.block;
        // SAFETY: the caller's place starts a vector.
        unsafe {
            let y = (x - self.table(centre, place)) * self.table(scale, place) + self.table(shift, place);
            if may_add && residual.is_present() { y + self.load(residual, place) } else { y }
        }
    }

    /// The output's gradient times the activation's slope, or 0 where the mask hides it.
    #[inline(always)]
    unsafe fn gradient(&self, x: Vector<T, S>, place: Place) -> Vector<T, S> {
        let activation = self.activation();
        // SAFETY: the caller's place starts a vector.
        unsafe {
            let mut g = self.load(self.block.grad_output, place);
            if OPTIONS >= FUSED && !RUNS && self.block.bits.is_present() {
                g = g.gated(activation, !Mask::<T, S>::from_bitmask(self.simd, self.load_bits(place)));
            } else if activation != Activation::None {
                // Only a curve's backward pass has a residual.
                g = g.sloped(activation, self.before_activation(x, place, OPTIONS == GENERAL));
            }
            self.masked(g, place)
        }
    }

    #[inline(always)]
    unsafe fn valid(&self, (row, column): Place) -> Option<Mask<T, S>> {
        if OPTIONS == PLAIN || RUNS || !self.block.mask.is_present() {
            return None;
        }
        const LOW: u64 = 0x7f7f_7f7f_7f7f_7f7f;
        // SAFETY: the caller's place starts a vector.
        let bytes = u64::from_le_bytes(unsafe { *self.block.mask.at(row, column) });
        // Sets the top bit of each byte that is not 0, then multiplies those bits into the top byte.
        let tops = (((bytes & LOW) + LOW) | bytes) & !LOW;
        Some(Mask::<T, S>::from_bitmask(self.simd, tops.wrapping_mul(0x0002_0408_1020_4081) >> 56))
    }

    #[inline(always)]
    unsafe fn load_bits(&self, (row, column): Place) -> u64 {
        let (first, mut bits) = (self.block.bits.at::<u8>(row, column / Self::PER_BYTE), 0);
        for i in 0..LANES / Self::PER_BYTE {
            // SAFETY: one of the bytes of the caller's vector.
            bits |= (u64::from(unsafe { *first.add(i) }) % (1 << Self::PER_BYTE)) << (i * Self::PER_BYTE);
        }
        bits
    }

    #[inline(always)]
    unsafe fn store_bits(&self, (row, column): Place, bits: u64) {
        let first = self.block.bits.at::<u8>(row, column / Self::PER_BYTE);
        for i in 0..LANES / Self::PER_BYTE {
            // SAFETY: one of the bytes of the caller's vector.
            unsafe { *first.add(i) = ((bits >> (i * Self::PER_BYTE)) % (1 << Self::PER_BYTE)) as u8 };
        }
    }

    #[inline(always)]
    unsafe fn load(&self, plane: Plane<T>, (row, column): Place) -> Vector<T, S> {
        // SAFETY: the caller's place starts a vector.
        T::unpack(self.simd, unsafe { *plane.at(row, column) })
    }

    #[inline(always)]
    pub unsafe fn table(&self, table: *const T::Real, (row, column): Place) -> Vector<T, S> {
        // SAFETY: the caller's place starts a vector.
        unsafe {
            if RUNS {
                Vector::<T, S>::splat(self.simd, *table.add(row))
            } else {
                Vector::<T, S>::load_array(self.simd, *table.add(column).cast())
            }
        }
    }

    #[inline(always)]
    fn zero(&self) -> Vector<T, S> {
        Vector::<T, S>::splat(self.simd, T::Real::default())
    }
}
