//! Giving a kernel dense rows of whole vectors: in place where a tensor has them, and else through a buffer.

use super::block::Plane;
use super::element::LANES;
use super::tiling::Span;
use crate::cpu::{Cpu, number, pages, scratch, strided};
use crate::error::Result;
use crate::problem::{BatchNorm, Dim, Dims, Tensor};
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

/// One tensor, in the row-major order of the problem's extents. Any samples come just outside the channels.
#[derive(Default)]
pub struct View {
    address: usize,
    dims: Dims,
}

impl View {
    pub fn new(problem: &BatchNorm, tensor: &Tensor) -> Self {
        if !tensor.is_present() {
            return Self::default();
        }
        let dim = |dim: usize| Dim { extent: problem.extents[dim], stride: tensor.strides[dim] };
        let samples = Dim { extent: problem.samples, stride: tensor.sample_stride };
        let (outside, inside) = (0..problem.channel_dim, problem.channel_dim..problem.ndim);
        Self {
            address: tensor.address,
            dims: outside.map(dim).chain([samples]).chain(inside.map(dim)).collect(),
        }
    }

    /// Gets the pages of a dense tensor ready, if all of it is about to be written.
    pub fn populate<T>(&self, cpu: Cpu) -> Result<()> {
        if self.address == 0 || !self.dims.is_contiguous() {
            return Ok(());
        }
        pages::populate(cpu, self.address..self.address + self.dims.count() as usize * size_of::<T>())
    }

    /// The span where it is, if it is absent or its rows are dense, whole vectors and evenly spaced.
    #[inline]
    fn in_place<T>(&self, span: Span) -> Option<Plane<T>> {
        if self.address == 0 {
            return Some(Plane::ABSENT);
        }
        if span.width < LANES {
            return None;
        }
        let reach = (span.rows - 1) * span.pitch + span.width;
        if let Some(offset) = strided::dense_offset(&self.dims, span.start, reach) {
            return Some(Plane { first: number::at(self.address, offset as i64), pitch: span.pitch });
        }
        // Some of a matrix's columns have gaps between their rows.
        let [rows, columns] = self.dims[..] else { return None };
        let fits = columns == Dim { extent: span.pitch as u64, stride: 1 }
            && rows.stride >= 0
            && span.start % span.pitch + span.width <= span.pitch;
        let first = || number::at(self.address, self.dims.offset(span.start as u64));
        fits.then(|| Plane { first: first(), pitch: rows.stride as usize })
    }

    /// Whether its neighbours in row-major order lie apart, as when it has another layout than the input.
    pub fn is_transposed(&self) -> bool {
        self.dims.innermost().stride.abs() > 1
    }

    /// If a span's rows are evenly spaced in stretches: each one's first row, its place, and its shape.
    fn matrices<T>(&self, span: Span) -> Option<impl Iterator<Item = (usize, Matrix<T>, [usize; 2])>> {
        let columns = self.dims.innermost();
        let is_in_rows =
            columns.extent == span.pitch as u64 && span.start % span.pitch + span.width <= span.pitch;
        let rows = match self.dims[..] {
            [] | [_] => Dim { extent: u64::MAX, stride: columns.stride.wrapping_mul(span.pitch as i64) },
            [.., rows, _] if is_in_rows => rows,
            _ => return None,
        };
        let (height, mut next) = (rows.extent as usize, 0);
        Some(std::iter::from_fn(move || {
            let (row, start) = (next, span.start + next * span.pitch);
            next += (span.rows - row).min(height - start / span.pitch % height);
            (next > row).then(|| {
                let first = number::at(self.address, self.dims.offset(start as u64));
                (row, (first, [rows.stride as isize, columns.stride as isize]), [next - row, span.width])
            })
        }))
    }

    /// A span to read.
    ///
    /// # Safety
    /// The span is in the tensor, which is readable and holds `T`.
    #[inline]
    pub unsafe fn read<T: Copy + Default>(&self, span: Span, buffer: &mut Vec<T>) -> Result<Plane<T>> {
        if let Some(plane) = self.in_place(span) {
            return Ok(plane);
        }
        let plane = room(span, 1, buffer)?;
        if let Some(matrices) = self.matrices::<T>(span) {
            for (row, (first, strides), shape) in matrices {
                // SAFETY: part of the span, and of its room.
                unsafe {
                    strided::copy((first, strides), (plane.at(row, 0), [plane.pitch as isize, 1]), shape)
                };
            }
            return Ok(plane);
        }
        for (start, dense) in lines(span) {
            // SAFETY: part of the span.
            unsafe { strided::gather(number::at(self.address, 0), &self.dims, start, &mut buffer[dense]) };
        }
        Ok(Plane { first: buffer.as_mut_ptr(), ..plane })
    }

    /// A span to write, which [`Self::flush`] must follow.
    #[inline]
    pub fn write<T: Default>(&self, span: Span, buffer: &mut Vec<T>) -> Result<Plane<T>> {
        self.in_place(span).map_or_else(|| room(span, 1, buffer), Ok)
    }

    /// # Safety
    /// The span is in the tensor, which is writable and holds `T`. No other thread has it.
    #[inline]
    pub unsafe fn flush<T: Copy>(&self, span: Span, buffer: &[T]) {
        if self.in_place::<T>(span).is_some() {
            return;
        }
        if let Some(matrices) = self.matrices(span) {
            let pitch = span.width.max(LANES);
            for (row, matrix, shape) in matrices {
                // SAFETY: part of the span, and of its room.
                unsafe {
                    strided::copy((buffer[row * pitch..].as_ptr(), [pitch as isize, 1]), matrix, shape)
                };
            }
            return;
        }
        for (start, dense) in lines(span) {
            // SAFETY: part of the span.
            unsafe { strided::scatter(number::at(self.address, 0), &self.dims, start, &buffer[dense]) };
        }
    }
}

/// Its first item, and the strides of its rows and its columns.
type Matrix<T> = (*mut T, [isize; 2]);

/// A buffer for a span, with one item for each `per_item` elements.
fn room<T: Default>(span: Span, per_item: usize, buffer: &mut Vec<T>) -> Result<Plane<T>> {
    let pitch = span.width.max(LANES) / per_item;
    Ok(Plane { first: scratch::take(buffer, span.rows * pitch)?.as_mut_ptr(), pitch })
}

/// The stretches of consecutive elements in a span: each one's first index, and its place in a buffer.
fn lines(span: Span) -> impl Iterator<Item = (usize, std::ops::Range<usize>)> {
    let pitch = span.width.max(LANES);
    let (rows, width) =
        if span.pitch == span.width { (1, span.rows * span.width) } else { (span.rows, span.width) };
    (0..rows).map(move |row| (span.start + row * span.pitch, row * pitch..row * pitch + width))
}

/// A gate's bits, if `address` is not 0. A span of whole vectors has whole bytes to itself. A ragged one may share
/// its bytes with another thread's, so it goes through a buffer, and then bit by bit.
pub struct Bits {
    pub address: usize,
    pub per_byte: usize,
}

impl Bits {
    /// The bits of a span, which are copied if they are to be `read`. Otherwise [`Self::flush`] must follow.
    ///
    /// # Safety
    /// The span is in the input, and is aligned unless it is ragged.
    #[inline]
    pub unsafe fn plane(&self, span: Span, read: bool, buffer: &mut Vec<u8>) -> Result<Plane<u8>> {
        if self.address == 0 {
            return Ok(Plane::ABSENT);
        } else if span.width >= LANES {
            let first = number::at(self.address, (span.start / self.per_byte) as i64);
            return Ok(Plane { first, pitch: span.pitch / self.per_byte });
        }
        let plane = room(span, self.per_byte, buffer)?;
        buffer.fill(0);
        for (byte, bit, place) in self.ragged(span).filter(|_| read) {
            // SAFETY: nothing writes the bits in a pass that reads them.
            let set = unsafe { *byte } >> bit & 1;
            buffer[place / self.per_byte] |= set << (place % self.per_byte);
        }
        Ok(Plane { first: buffer.as_mut_ptr(), ..plane })
    }

    /// # Safety
    /// As for [`Self::plane`], and the bits are writable.
    #[inline]
    pub unsafe fn flush(&self, span: Span, buffer: &[u8]) {
        if self.address == 0 || span.width >= LANES {
            return;
        }
        for (byte, bit, place) in self.ragged(span) {
            let set = buffer[place / self.per_byte] >> (place % self.per_byte) & 1;
            // SAFETY: only ragged spans touch this byte, and they all come here.
            let byte = unsafe { AtomicU8::from_ptr(byte) };
            // This also clears the bits that no element has.
            byte.fetch_and(!(1 << bit) & (u8::MAX >> (8 - self.per_byte)), Relaxed);
            byte.fetch_or(set << bit, Relaxed);
        }
    }

    /// For each element of a ragged span: its byte, its bit, and its place in a buffer.
    fn ragged(&self, span: Span) -> impl Iterator<Item = (*mut u8, usize, usize)> {
        let elements = lines(span).flat_map(|(start, places)| (start..).zip(places));
        elements.map(|(i, place)| {
            (number::at(self.address, (i / self.per_byte) as i64), i % self.per_byte, place)
        })
    }
}
