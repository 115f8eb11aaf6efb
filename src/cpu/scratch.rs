//! Allocation that fails with a status. Whatever grows with the problem is allocated here.

use crate::error::{Error, Result};

/// Makes room for `more` items.
#[inline]
pub fn reserve<T>(items: &mut Vec<T>, more: usize) -> Result<()> {
    items.try_reserve(more).map_err(|_| out_of_memory(items.len().saturating_add(more), size_of::<T>()))
}

#[cold]
fn out_of_memory(count: usize, size: usize) -> Error {
    let bytes = count.saturating_mul(size);
    error!(OutOfMemory, "could not allocate {bytes} bytes of scratch; free memory, or split the input")
}

/// The first `len` items of a buffer that only grows. They hold whatever their last use left.
#[inline]
pub fn take<T: Default>(items: &mut Vec<T>, len: usize) -> Result<&mut [T]> {
    if items.len() < len {
        reserve(items, len - items.len())?;
        items.resize_with(len, T::default);
    }
    Ok(&mut items[..len])
}

#[inline]
pub fn push<T>(items: &mut Vec<T>, item: T) -> Result<()> {
    reserve(items, 1)?;
    items.push(item);
    Ok(())
}

#[inline]
pub fn extend<T: Copy>(items: &mut Vec<T>, more: &[T]) -> Result<()> {
    reserve(items, more.len())?;
    items.extend_from_slice(more);
    Ok(())
}

pub fn collect<T>(source: impl ExactSizeIterator<Item = T>) -> Result<Vec<T>> {
    let mut items = Vec::new();
    reserve(&mut items, source.len())?;
    items.extend(source);
    Ok(items)
}
