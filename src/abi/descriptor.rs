//! Reading a caller's descriptor, whichever release it was compiled against.

use crate::error::Result;
use crate::problem::{MAX_DIMS, Shape};

/// Larger than any descriptor will be, so that a garbage size is refused and not read.
const MAX_SIZE: usize = 4096;

/// A C struct that starts with `struct_size: u32` and `flags: u32`.
///
/// # Safety
/// Every bit pattern must be a valid value.
pub(super) unsafe trait Descriptor: Copy {
    const NAME: &str;
    /// The size in the first release. Fields added later read as zero for older callers.
    const FIRST_SIZE: usize;
    const FLAGS: u32;
}

/// Copies a descriptor.
///
/// # Safety
/// `desc` is null, or points to as many readable bytes as its `struct_size` says.
pub(super) unsafe fn read<D: Descriptor>(desc: *const D) -> Result<D> {
    require!(!desc.is_null(), "desc is null");
    // SAFETY: every descriptor starts with its size.
    let size = unsafe { desc.cast::<u32>().read_unaligned() } as usize;
    require!(
        (D::FIRST_SIZE..=MAX_SIZE).contains(&size),
        "struct_size is {size}; set it to sizeof({})",
        D::NAME
    );
    // SAFETY: the caller vouches for `size` bytes.
    let bytes = unsafe { std::slice::from_raw_parts(desc.cast::<u8>(), size) };
    let (known, tail) = bytes.split_at(size.min(size_of::<D>()));
    if tail.iter().any(|&byte| byte != 0) {
        return Err(error!(
            Unsupported,
            "{} sets fields past the {} bytes that this library knows; zero them or upgrade ferrostat",
            D::NAME,
            known.len()
        ));
    }
    let unknown = u32::from_ne_bytes([known[4], known[5], known[6], known[7]]) & !D::FLAGS;
    if unknown != 0 {
        return Err(error!(
            Unsupported,
            "flags has the bits {unknown:#x}, which {} does not take; clear them, or upgrade ferrostat",
            D::NAME
        ));
    }
    let mut copy = std::mem::MaybeUninit::<D>::zeroed();
    // SAFETY: `known` is no longer than a `D`, and any bits are a valid `D`.
    unsafe {
        copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len());
        Ok(copy.assume_init())
    }
}

/// # Safety
/// `array` is null, or points to `len` values that outlive the result.
pub(super) unsafe fn array<'a, T>(name: &str, array: *const T, len: usize) -> Result<Option<&'a [T]>> {
    require!(array.is_aligned(), "{name} ({array:p}) is not aligned to {} bytes", align_of::<T>());
    // SAFETY: the pointer is aligned and not null, and the caller vouches for the length.
    Ok((!array.is_null()).then(|| unsafe { std::slice::from_raw_parts(array, len) }))
}

/// # Safety
/// `shape` is null, or points to `ndim` values.
pub(super) unsafe fn shape(ndim: i32, shape: *const i64) -> Result<Shape> {
    require!(ndim >= 0, "ndim is {ndim}; it cannot be negative");
    if ndim as usize > MAX_DIMS {
        return Err(error!(Unsupported, "ndim is {ndim}; the limit is {MAX_DIMS}, so merge some dimensions"));
    }
    require!(ndim == 0 || !shape.is_null(), "shape is null, but ndim is {ndim}");
    // SAFETY: passed on from the caller.
    Shape::new(unsafe { array("shape", shape, ndim as usize) }?.unwrap_or_default())
}

/// # Safety
/// `strides` is null, or points to a value for each dimension of `shape`.
pub(super) unsafe fn strides(name: &str, shape: &Shape, strides: *const i64) -> Result<[i64; MAX_DIMS]> {
    // SAFETY: passed on from the caller.
    shape.strides(name, unsafe { array(name, strides, shape.extents().len()) }?)
}
