//! Vectors of batchnorm's element types, and the type that each computes in.

use super::activation::{DOUBLE, SINGLE, Series};
use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16, f64x8, u16x8, u16x16, u32x8, u32x16};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
#[cfg(target_arch = "x86_64")]
use std::arch::x86_64 as x86;

/// The elements in a vector. It is the same at every SIMD level, and so are the order of the sums and the results.
pub const LANES: usize = 8;

/// Float64 for float64 input, and float32 for the rest.
pub trait Real: SimdFloatElement + Into<f64> + Send + Sync {
    type Vector<S: Simd>: SimdFloat<S, Element = Self, Array = [Self; LANES]>;
    /// Of 64 bytes, for work whose order does not matter.
    type Wide<S: Simd>: SimdFloat<S, Element = Self>;
    const GREATEST: f64;
    /// Two to this power, and its reciprocal, are normal numbers.
    const MOST_EXPONENT: i32;
    const SERIES: &Series;

    fn nearest(value: f64) -> Self;
    fn widen<S: Simd>(vector: Self::Vector<S>) -> f64x8<S>;
}

impl Real for f32 {
    type Vector<S: Simd> = f32x8<S>;
    type Wide<S: Simd> = f32x16<S>;
    const GREATEST: f64 = f32::MAX as f64;
    const MOST_EXPONENT: i32 = 126;
    const SERIES: &Series = &SINGLE;

    #[inline(always)]
    fn nearest(value: f64) -> Self {
        value as f32
    }

    #[inline(always)]
    fn widen<S: Simd>(vector: f32x8<S>) -> f64x8<S> {
        // Converting the halves apart would take three instructions.
        #[cfg(target_arch = "x86_64")]
        if vector.simd.level().as_avx512().is_some() {
            // SAFETY: the level has the instruction.
            return unsafe { x86::_mm512_cvtps_pd(vector.into()) }.simd_into(vector.simd);
        }
        let (low, high) = vector.widen();
        low.combine(high)
    }
}

impl Real for f64 {
    type Vector<S: Simd> = f64x8<S>;
    type Wide<S: Simd> = f64x8<S>;
    const GREATEST: f64 = f64::MAX;
    const MOST_EXPONENT: i32 = 1022;
    const SERIES: &Series = &DOUBLE;

    #[inline(always)]
    fn nearest(value: f64) -> Self {
        value
    }

    #[inline(always)]
    fn widen<S: Simd>(vector: f64x8<S>) -> f64x8<S> {
        vector
    }
}

pub type Vector<T, S> = <<T as Element>::Real as Real>::Vector<S>;
pub type Wide<T, S> = <<T as Element>::Real as Real>::Wide<S>;

pub trait Element: Copy + Default + Send + Sync {
    type Real: Real;

    fn unpack<S: Simd>(simd: S, elements: [Self; LANES]) -> Vector<Self, S>;
    /// Rounds to nearest, ties to even.
    fn pack<S: Simd>(simd: S, vector: Vector<Self, S>) -> [Self; LANES];
    /// The same, for the elements of one wide vector.
    fn unpack_wide<S: Simd>(simd: S, elements: &[Self]) -> Wide<Self, S>;
    fn pack_wide<S: Simd>(simd: S, vector: Wide<Self, S>, elements: &mut [Self]);
}

impl<R: Real> Element for R {
    type Real = R;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, elements: [R; LANES]) -> R::Vector<S> {
        R::Vector::load_array(simd, elements)
    }

    #[inline(always)]
    fn pack<S: Simd>(_: S, vector: R::Vector<S>) -> [R; LANES] {
        vector.to_array()
    }

    #[inline(always)]
    fn unpack_wide<S: Simd>(simd: S, elements: &[R]) -> R::Wide<S> {
        R::Wide::from_slice(simd, elements)
    }

    #[inline(always)]
    fn pack_wide<S: Simd>(_: S, vector: R::Wide<S>, elements: &mut [R]) {
        vector.store_slice(elements);
    }
}

/// Gives each lane's bits in the low half of a lane of `$bits`.
macro_rules! round_to_bf16 {
    ($simd:ident, $vector:ident, $bits:ident) => {{
        let bits: $bits<S> = $vector.bitcast();
        let rounded = (bits + ((bits >> 16) & 1) + 0x7fff) >> 16;
        $vector.is_nan().select($bits::splat($simd, 0x7fc0), rounded)
    }};
}

impl Element for bf16 {
    type Real = f32;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, elements: [Self; LANES]) -> f32x8<S> {
        let (low, high) = u16x8::from_slice(simd, elements.reinterpret_cast()).widen();
        (low.combine(high) << 16).bitcast()
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, vector: f32x8<S>) -> [Self; LANES] {
        let (low, high) = round_to_bf16!(simd, vector, u32x8).split();
        let mut elements = [Self::ZERO; LANES];
        low.relaxed_narrow(high).store_slice(elements.reinterpret_cast_mut());
        elements
    }

    #[inline(always)]
    fn unpack_wide<S: Simd>(simd: S, elements: &[Self]) -> f32x16<S> {
        let (low, high) = u16x16::from_slice(simd, elements.reinterpret_cast()).widen();
        (low.combine(high) << 16).bitcast()
    }

    #[inline(always)]
    fn pack_wide<S: Simd>(simd: S, vector: f32x16<S>, elements: &mut [Self]) {
        let (low, high) = round_to_bf16!(simd, vector, u32x16).split();
        low.relaxed_narrow(high).store_slice(elements.reinterpret_cast_mut());
    }
}

// `half` uses the same instructions, but checks for them at each call, which keeps it from being inlined.
impl Element for f16 {
    type Real = f32;

    #[inline(always)]
    fn unpack<S: Simd>(simd: S, elements: [Self; LANES]) -> f32x8<S> {
        #[cfg(target_arch = "x86_64")]
        if simd.level().as_avx2().is_some() {
            let bits = u16x8::from_slice(simd, elements.reinterpret_cast());
            // SAFETY: the AVX2 level includes F16C.
            return unsafe { x86::_mm256_cvtph_ps(bits.into()) }.simd_into(simd);
        }
        let mut values = [0.0; LANES];
        elements.convert_to_f32_slice(&mut values);
        values.simd_into(simd)
    }

    #[inline(always)]
    fn pack<S: Simd>(simd: S, vector: f32x8<S>) -> [Self; LANES] {
        let mut elements = [Self::ZERO; LANES];
        #[cfg(target_arch = "x86_64")]
        if simd.level().as_avx2().is_some() {
            // SAFETY: the AVX2 level includes F16C.
            let bits = unsafe { x86::_mm256_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>(vector.into()) };
            u16x8::simd_from(simd, bits).store_slice(elements.reinterpret_cast_mut());
            return elements;
        }
        let _ = simd;
        elements.convert_from_f32_slice(vector.as_slice());
        elements
    }

    #[inline(always)]
    fn unpack_wide<S: Simd>(simd: S, elements: &[Self]) -> f32x16<S> {
        #[cfg(target_arch = "x86_64")]
        if simd.level().as_avx512().is_some() {
            let bits = u16x16::from_slice(simd, elements.reinterpret_cast());
            // SAFETY: the level has the instruction.
            return unsafe { x86::_mm512_cvtph_ps(bits.into()) }.simd_into(simd);
        }
        let halves = elements.as_chunks().0;
        Self::unpack(simd, halves[0]).combine(Self::unpack(simd, halves[1]))
    }

    #[inline(always)]
    fn pack_wide<S: Simd>(simd: S, vector: f32x16<S>, elements: &mut [Self]) {
        #[cfg(target_arch = "x86_64")]
        if simd.level().as_avx512().is_some() {
            // SAFETY: the level has the instruction.
            let bits = unsafe { x86::_mm512_cvtps_ph::<{ x86::_MM_FROUND_TO_NEAREST_INT }>(vector.into()) };
            return u16x16::simd_from(simd, bits).store_slice(elements.reinterpret_cast_mut());
        }
        let (halves, (low, high)) = (elements.as_chunks_mut().0, vector.split());
        (halves[0], halves[1]) = (Self::pack(simd, low), Self::pack(simd, high));
    }
}
