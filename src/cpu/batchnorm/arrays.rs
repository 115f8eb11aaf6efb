//! The problem's small buffers, as arrays that know their lengths.

use crate::cpu::{Cpu, number, pages, scratch};
use crate::error::Result;
use crate::problem::{BatchNorm, DType, Stage};
use fearless_simd::{Level, dispatch};
use std::ops::Range;

/// Compiles a loop for each SIMD level and for each usual type, so that it takes vectors. It works on copies of
/// the named variables, which its stores then cannot change.
macro_rules! by_type {
    ($level:ident, $dtype:ident, ($($name:ident),*), $work:expr) => {
        dispatch!($level, _simd => {
            let ($($name),*) = ($($name),*);
            match $dtype {
                DType::F32 => { let $dtype = DType::F32; $work }
                DType::F64 => { let $dtype = DType::F64; $work }
                _ => $work,
            }
        })
    };
}

/// Numbers of a type that is known only at run time. One that is absent drops what is written to it.
/// Threads may share one, if each keeps to its own elements.
pub struct Array {
    level: Level,
    dtype: DType,
    address: usize,
    len: usize,
}

impl Array {
    pub fn is_present(&self) -> bool {
        self.address != 0
    }

    /// # Safety
    /// `items` hold `dtype` and outlive the array, which is only read.
    pub unsafe fn of<T>(level: Level, dtype: DType, items: &[T]) -> Self {
        Self { level, dtype, address: items.as_ptr().expose_provenance(), len: items.len() }
    }

    /// Another like it, yet to be written, and the memory that must outlive it.
    pub fn twin(&self, cpu: Cpu) -> Result<(Self, Vec<u64>)> {
        let (mut twin, mut memory) = (Self { ..*self }, Vec::<u64>::new());
        if self.is_present() {
            scratch::reserve(&mut memory, self.bytes().div_ceil(8))?;
            twin.address = memory.as_mut_ptr().expose_provenance();
            twin.populate(cpu)?;
        }
        Ok((twin, memory))
    }

    pub fn copy_from(&self, twin: &Self) {
        assert!(self.bytes() == twin.bytes());
        // SAFETY: the whole of both, which is nothing if they are absent.
        unsafe { number::at::<u8>(self.address, 0).copy_from(number::at(twin.address, 0), self.bytes()) }
    }

    /// Gets its pages ready, if all of it is about to be written.
    pub fn populate(&self, cpu: Cpu) -> Result<()> {
        pages::populate(cpu, self.address..self.address + self.bytes())
    }

    fn bytes(&self) -> usize {
        if self.is_present() { self.len * self.dtype.size() as usize } else { 0 }
    }

    pub fn get(&self, i: usize) -> f64 {
        assert!(self.is_present() && i < self.len);
        // SAFETY: one of its elements.
        unsafe { number::load(self.dtype, self.address, i as i64) }
    }

    pub fn read(&self, range: Range<usize>, absent: f64) -> Result<Vec<f64>> {
        assert!(range.end <= self.len);
        let (&Self { level, dtype, address, .. }, len) = (self, range.len());
        if address == 0 {
            return scratch::collect(range.map(|_| absent));
        }
        let mut values = Vec::<f64>::new();
        scratch::reserve(&mut values, len)?;
        let (start, to) = (range.start, values.as_mut_ptr());
        // SAFETY: its elements, which fill the room that was reserved.
        unsafe {
            by_type!(
                level,
                dtype,
                (start, len, address, to),
                for i in 0..len {
                    *to.add(i) = number::load(dtype, address, (start + i) as i64);
                }
            );
            values.set_len(len);
        }
        Ok(values)
    }

    /// As `read`, of an array that is present, and without allocating.
    pub fn read_into(&self, start: usize, values: &mut [f64]) {
        assert!(self.is_present() && start + values.len() <= self.len);
        let Self { level, dtype, address, .. } = *self;
        by_type!(
            level,
            dtype,
            (start, address, values),
            for (i, value) in values.iter_mut().enumerate() {
                // SAFETY: one of its elements.
                *value = unsafe { number::load(dtype, address, (start + i) as i64) };
            }
        );
    }

    pub fn write(&self, start: usize, values: &[f64]) {
        assert!(start + values.len() <= self.len);
        let Self { level, dtype, address, .. } = *self;
        if address != 0 {
            by_type!(
                level,
                dtype,
                (start, address, values),
                for (i, &value) in values.iter().enumerate() {
                    // SAFETY: one of its elements.
                    unsafe { number::store(dtype, address, (start + i) as i64, value) };
                }
            );
        }
    }

    /// An element of an array that is present, and has words of 8 bytes.
    fn word(&self, i: usize) -> *mut i64 {
        assert!(self.is_present() && i < self.len && self.dtype.size() == 8);
        number::at(self.address, i as i64)
    }

    pub fn count(&self, i: usize) -> i64 {
        // SAFETY: one of its elements.
        unsafe { *self.word(i) }
    }

    pub fn set_count(&self, i: usize, count: i64) {
        // SAFETY: one of its elements.
        unsafe { *self.word(i) = count }
    }
}

pub struct Arrays {
    pub weight: Array,
    pub bias: Array,
    pub running_mean: Array,
    pub running_var: Array,
    pub batches_tracked: Array,
    pub grad_weight: Array,
    pub grad_bias: Array,
    pub saved_mean: Array,
    pub saved_inverse_deviation: Array,
    /// For each rank a count, and two runs with a number for each channel.
    pub records: Array,
}

impl Arrays {
    /// # Safety
    /// The problem's buffers are there, and nothing else writes them while the arrays live. Only those that the
    /// stage may write are set.
    pub unsafe fn new(level: Level, p: &BatchNorm) -> Self {
        let array = |dtype, address, len: u64| Array { level, dtype, address, len: len as usize };
        let records = if matches!(p.stage, Stage::Merge | Stage::BackwardApply) { p.ranks } else { 1 };
        Self {
            weight: array(p.parameter_dtype, p.weight, p.channels),
            bias: array(p.parameter_dtype, p.bias, p.channels),
            running_mean: array(p.running_dtype, p.running_mean, p.channels),
            running_var: array(p.running_dtype, p.running_var, p.channels),
            batches_tracked: array(DType::I64, p.batches_tracked, 1),
            grad_weight: array(p.parameter_dtype, p.grad_weight, p.channels),
            grad_bias: array(p.parameter_dtype, p.grad_bias, p.channels),
            saved_mean: array(p.saved.dtype, p.saved.mean, p.statistics()),
            saved_inverse_deviation: array(p.saved.dtype, p.saved.inverse_deviation, p.statistics()),
            records: array(DType::F64, p.records, records * (1 + 2 * p.channels)),
        }
    }
}
