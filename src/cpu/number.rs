//! Single elements of a type that is known only at run time.

use crate::problem::DType;
use half::{bf16, f16};
use std::ptr::with_exposed_provenance_mut;

/// Element `offset` of the array of `T` at `address`.
#[inline(always)]
pub fn at<T>(address: usize, offset: i64) -> *mut T {
    with_exposed_provenance_mut::<T>(address).wrapping_offset(offset as isize)
}

/// The bits of one element.
///
/// # Safety
/// The element is readable.
#[inline(always)]
pub unsafe fn load_bits(dtype: DType, address: usize, offset: i64) -> u64 {
    // SAFETY: passed on from the caller.
    unsafe {
        match dtype.size() {
            1 => at::<u8>(address, offset).read().into(),
            2 => at::<u16>(address, offset).read().into(),
            4 => at::<u32>(address, offset).read().into(),
            _ => at::<u64>(address, offset).read(),
        }
    }
}

/// Writes the low bits as one element, unless the array is absent.
///
/// # Safety
/// `address` is 0, or the element is writable.
#[inline(always)]
pub unsafe fn store_bits(dtype: DType, address: usize, offset: i64, bits: u64) {
    // SAFETY: passed on from the caller.
    unsafe {
        match dtype.size() {
            _ if address == 0 => {}
            1 => at::<u8>(address, offset).write(bits as u8),
            2 => at::<u16>(address, offset).write(bits as u16),
            4 => at::<u32>(address, offset).write(bits as u32),
            _ => at::<u64>(address, offset).write(bits),
        }
    }
}

/// One element's value.
///
/// # Safety
/// As for [`load_bits`].
#[inline(always)]
pub unsafe fn load(dtype: DType, address: usize, offset: i64) -> f64 {
    // SAFETY: passed on from the caller.
    unsafe {
        match dtype {
            // The usual types of a per-channel array are spared two jumps and a call.
            DType::F32 => at::<f32>(address, offset).read().into(),
            DType::F64 => at::<f64>(address, offset).read(),
            _ => to_f64(dtype, load_bits(dtype, address, offset)),
        }
    }
}

/// Writes one element of a floating type, unless the array is absent.
///
/// # Safety
/// As for [`store_bits`].
#[inline(always)]
pub unsafe fn store(dtype: DType, address: usize, offset: i64, value: f64) {
    // SAFETY: passed on from the caller.
    unsafe {
        match dtype {
            // As in `load`.
            DType::F32 if address != 0 => at::<f32>(address, offset).write(value as f32),
            DType::F64 if address != 0 => at::<f64>(address, offset).write(value),
            _ => store_bits(dtype, address, offset, from_f64(dtype, value)),
        }
    }
}

#[inline(always)]
pub fn to_f64(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).to_f32().into(),
        DType::BF16 => f32::from_bits((bits as u32) << 16).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        DType::F64 => f64::from_bits(bits),
        DType::I8 => (bits as i8).into(),
        DType::I16 => (bits as i16).into(),
        DType::I32 => (bits as i32).into(),
        DType::I64 => bits as i64 as f64,
        DType::U8 | DType::U16 | DType::U32 | DType::U64 => bits as f64,
    }
}

/// The nearest value of a floating type, rounded once.
#[inline(always)]
pub fn from_f64(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(round_to_odd(value)).to_bits().into(),
        DType::BF16 => bf16::from_f32(round_to_odd(value)).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// Truncates, and sets the last bit if anything was lost. Rounding that to a narrower type gives what rounding
/// `value` itself would.
fn round_to_odd(value: f64) -> f32 {
    let nearest = value as f32;
    if f64::from(nearest) == value || value.is_nan() {
        return nearest;
    }
    let overshot = f64::from(nearest).abs() > value.abs();
    f32::from_bits((nearest.to_bits() - u32::from(overshot)) | 1)
}

/// The bits of +infinity, for a floating type.
pub fn infinity(dtype: DType) -> Option<u64> {
    dtype.is_float().then(|| from_f64(dtype, f64::INFINITY))
}

/// As [`from_f64`], but +0 for whatever rounds to a zero, and the positive quiet NaN for a NaN.
#[inline(always)]
pub fn canonical(dtype: DType, value: f64) -> u64 {
    if value.is_nan() {
        let exponent = from_f64(dtype, f64::INFINITY);
        return exponent | exponent >> 1;
    }
    let bits = from_f64(dtype, value);
    if bits == 1 << (8 * dtype.size() - 1) { 0 } else { bits }
}
