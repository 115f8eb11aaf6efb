//! Keys: signed integers that order as the elements rank, the first in rank being the least.

use crate::cpu::number;
use crate::problem::DType;
use fearless_simd::prelude::*;

/// A key, or the raw bits of an element of that width.
pub trait Key: SimdIntElement + Into<i64> + Send + Sync + 'static {
    const MIN: Self;
    const MAX: Self;

    /// The low bits.
    fn wrap(value: i64) -> Self;

    /// The bits, extended with zeros.
    #[inline(always)]
    fn bits(self) -> u64 {
        self.into() as u64 & (u64::MAX >> (64 - Self::BITS))
    }
}

macro_rules! keys {
    ($($integer:ty),*) => {$(
        impl Key for $integer {
            const MIN: Self = <$integer>::MIN;
            const MAX: Self = <$integer>::MAX;

            #[inline(always)]
            fn wrap(value: i64) -> Self {
                value as Self
            }
        }
    )*};
}
keys!(i8, i16, i32, i64);

/// The widest vector of keys that a SIMD level has.
pub type Vector<K, S> = <K as SimdIntElement>::Native<S>;

/// How raw bits become a key. One formula serves every type and direction, so nothing is compiled for each.
#[derive(Clone, Copy)]
pub struct Order<K> {
    /// The bits that count: all but a float's sign.
    magnitude: K,
    /// All ones if the sign bit negates them. That gives both zeros one key, and an integer its magnitude.
    negate: K,
    /// Any greater magnitude is a NaN, and gets the greatest key.
    infinity: K,
    /// Flipped last: the top bit of an unsigned number, and every bit to rank the largest first.
    flip: K,
}

impl<K: Key> Order<K> {
    /// For what are keys already.
    pub fn identity() -> Self {
        Self { magnitude: K::wrap(-1), negate: K::wrap(0), infinity: K::MAX, flip: K::wrap(0) }
    }

    pub fn ascending(dtype: DType, by_magnitude: bool) -> Self {
        let all_if = |condition| K::wrap(-i64::from(condition));
        if let Some(infinity) = number::infinity(dtype) {
            let infinity = K::wrap(infinity as i64);
            return Self { magnitude: K::MAX, negate: all_if(!by_magnitude), infinity, flip: K::wrap(0) };
        }
        let signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        let flip = K::MIN & all_if(!signed || by_magnitude);
        Self { negate: all_if(signed && by_magnitude), flip, ..Self::identity() }
    }

    /// The ascending order by value of the same type, which is a float.
    #[inline(always)]
    pub fn of_floats(self) -> Self {
        Self { magnitude: K::MAX, negate: K::wrap(-1), infinity: self.infinity, flip: K::wrap(0) }
    }

    pub fn reversed(self) -> Self {
        Self { flip: !self.flip, ..self }
    }

    /// Whether the greatest key of an ascending order stands for NaN, and not for a number.
    #[inline(always)]
    pub fn has_nan(self) -> bool {
        self.infinity != K::MAX
    }

    #[inline(always)]
    pub fn key(self, raw: K) -> K {
        let magnitude = raw & self.magnitude;
        let negate = (raw >> (K::BITS - 1)) & self.negate;
        let signed = K::wrap((magnitude ^ negate).into().wrapping_sub(negate.into()));
        std::hint::select_unpredictable(magnitude > self.infinity, K::MAX, signed) ^ self.flip
    }

    /// [`Self::key`] of each lane.
    #[inline(always)]
    pub fn keys<S: Simd>(self, simd: S, raw: Vector<K, S>) -> Vector<K, S> {
        let magnitude = raw & self.magnitude;
        let negate = (raw >> (K::BITS as u32 - 1)) & self.negate;
        let greatest = Vector::<K, S>::splat(simd, K::MAX);
        magnitude.simd_gt(self.infinity).select(greatest, (magnitude ^ negate) - negate) ^ self.flip
    }

    /// The raw bits that stand for a key of an ascending order by value: +0 for a zero, and the positive
    /// quiet NaN for a NaN.
    #[inline(always)]
    pub fn raw(self, key: K) -> K {
        if !self.has_nan() {
            key ^ self.flip
        } else if key == K::MAX {
            self.infinity | self.infinity >> 1
        } else {
            K::wrap(key.into().abs()) | key & K::MIN
        }
    }
}
