//! Top-k, median and quantiles within each segment of the first axis.

use super::call::{self, Call, Placement};
use super::descriptor::{self, Descriptor};
use super::select::{self, FERROSTAT_MEDIAN_MEAN, FERROSTAT_QUANTILE_ELEMENTS, ferrostat_interpolation};
use super::status::ferrostat_status;
use super::topk::{FERROSTAT_TOPK_BY_MAGNITUDE, FERROSTAT_TOPK_SMALLEST, FERROSTAT_TOPK_UNSORTED};
use super::types::*;
use crate::error::Result;
use crate::problem::Access::{Read, Write};
use crate::problem::{DType, MAX_DIMS, NanRule, Problem, Rows, Segments, Select, Selection, Shape};
use crate::problem::{Target, TopK};
use std::ffi::c_void;

/// Flag for the functions of segments: `offsets` are int32_t, not int64_t.
pub const FERROSTAT_OFFSETS_I32: u32 = 0x10;

/// The best k values of each segment of the first axis, for each index of the other axes.
///
/// Segment i is from offsets[i] up to offsets[i + 1], so there are `segments` + 1 offsets. They are dense, and in the
/// same memory as the input. They need not start at 0 or end at shape[0]. On the host, offsets that fall or leave
/// 0..shape[0] are an error. On CUDA a segment's start is clamped to 0..shape[0], and its end to start..shape[0].
/// Indices count along the whole first axis. For ferrostat_workspace_bound, the offsets are part of the input.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrostat_segment_topk_desc {
    pub struct_size: u32,
    /// FERROSTAT_TOPK_SMALLEST, FERROSTAT_TOPK_UNSORTED, FERROSTAT_TOPK_BY_MAGNITUDE, FERROSTAT_OFFSETS_I32,
    /// FERROSTAT_INDICES_I32 and FERROSTAT_PORTABLE.
    pub flags: u32,
    pub memory: ferrostat_memory,
    pub dtype: ferrostat_dtype,
    /// The most CPU threads to use on host memory, or 0 for one on each core.
    pub threads: i32,
    /// At least 1.
    pub ndim: i32,
    pub shape: *const i64,
    pub strides: *const i64,
    pub segments: i64,
    /// From 0. The results of a segment shorter than k end with index -1 and value 0.
    pub k: i64,
}

/// The median of each segment, with segments as in ferrostat_segment_topk_desc.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrostat_segment_median_desc {
    pub struct_size: u32,
    /// FERROSTAT_OFFSETS_I32, and the flags of ferrostat_median_desc.
    pub flags: u32,
    pub memory: ferrostat_memory,
    pub dtype: ferrostat_dtype,
    /// The most CPU threads to use on host memory, or 0 for one on each core.
    pub threads: i32,
    /// At least 1.
    pub ndim: i32,
    pub shape: *const i64,
    pub strides: *const i64,
    pub segments: i64,
    /// Optional: an empty segment's result, as one element of the values' type in host memory. Without it that is
    /// NaN, or 0 for integers. Its index is -1.
    pub fill: *const c_void,
}

/// Quantiles of each segment, with segments as in ferrostat_segment_topk_desc. Each segment gives what
/// ferrostat_quantile gives for a row.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrostat_segment_quantile_desc {
    pub struct_size: u32,
    /// FERROSTAT_OFFSETS_I32, FERROSTAT_INDICES_I32, FERROSTAT_SKIP_NAN, FERROSTAT_VALUES_F64,
    /// FERROSTAT_QUANTILE_ELEMENTS and FERROSTAT_PORTABLE.
    pub flags: u32,
    pub memory: ferrostat_memory,
    pub dtype: ferrostat_dtype,
    /// The most CPU threads to use on host memory, or 0 for one on each core.
    pub threads: i32,
    /// At least 1.
    pub ndim: i32,
    pub shape: *const i64,
    pub strides: *const i64,
    pub segments: i64,
    /// As in ferrostat_segment_median_desc.
    pub fill: *const c_void,
    /// This and the next three are as in ferrostat_quantile_desc.
    pub q_count: i32,
    pub q_dtype: ferrostat_dtype,
    pub q_memory: ferrostat_memory,
    pub interpolation: ferrostat_interpolation,
}

const SHARED_FLAGS: u32 = FERROSTAT_PORTABLE | FERROSTAT_INDICES_I32 | FERROSTAT_OFFSETS_I32;

// SAFETY: integers and raw pointers only.
unsafe impl Descriptor for ferrostat_segment_topk_desc {
    const NAME: &str = "ferrostat_segment_topk_desc";
    const FIRST_SIZE: usize = 56;
    const FLAGS: u32 =
        SHARED_FLAGS | FERROSTAT_TOPK_SMALLEST | FERROSTAT_TOPK_UNSORTED | FERROSTAT_TOPK_BY_MAGNITUDE;
}

// SAFETY: integers and raw pointers only.
unsafe impl Descriptor for ferrostat_segment_median_desc {
    const NAME: &str = "ferrostat_segment_median_desc";
    const FIRST_SIZE: usize = 56;
    const FLAGS: u32 = SHARED_FLAGS | FERROSTAT_SKIP_NAN | FERROSTAT_VALUES_F64 | FERROSTAT_MEDIAN_MEAN;
}

// SAFETY: integers and raw pointers only.
unsafe impl Descriptor for ferrostat_segment_quantile_desc {
    const NAME: &str = "ferrostat_segment_quantile_desc";
    const FIRST_SIZE: usize = 72;
    const FLAGS: u32 = SHARED_FLAGS | FERROSTAT_SKIP_NAN | FERROSTAT_VALUES_F64 | FERROSTAT_QUANTILE_ELEMENTS;
}

/// The checked fields that all three descriptors start with.
struct Input {
    flags: u32,
    shape: Shape,
    strides: [i64; MAX_DIMS],
    rows: Rows,
    segments: u64,
    placement: Placement,
}

/// Reads a descriptor, and checks its [`Input`].
macro_rules! read {
    ($desc:ident) => {{
        let desc = descriptor::read($desc)?;
        let shape = descriptor::shape(desc.ndim, desc.shape)?;
        let strides = descriptor::strides("strides", &shape, desc.strides)?;
        let placement = Placement::new(desc.memory, desc.flags, desc.threads)?;
        require!(desc.ndim > 0, "ndim is 0; segments need a first axis");
        let segments = desc.segments;
        require!((0..=1 << 48).contains(&segments), "segments is {segments}; it must be from 0 to 2^48");
        let rows = Rows::new(dtype("dtype", desc.dtype)?, &shape, &strides, 1);
        (desc, Input { flags: desc.flags, shape, strides, rows, segments: segments as u64, placement })
    }};
}

impl Input {
    fn has(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    /// `pointers` are the input, offsets, values and indices, or `None` for a workspace query.
    fn call(self, selection: Selection, fill: u64, pointers: Option<[*const c_void; 4]>) -> Result<Call> {
        let offset_dtype = if self.has(FERROSTAT_OFFSETS_I32) { DType::I32 } else { DType::I64 };
        let Self { shape, strides, rows, segments: count, mut placement, .. } = self;
        let mut problem = Segments { selection, count, offsets: 0, offset_dtype, fill };
        let results = problem.results();
        if results > 1 << 48 {
            return Err(error!(Unsupported, "segments is {count}, which gives more than 2^48 results"));
        }
        if let Some([input, offsets, values, indices]) = pointers.filter(|_| results > 0) {
            let size = rows.dtype.size();
            let input = placement.tensor("input", input, size, (&shape, &strides), Read)?;
            problem.offsets = placement.required("offsets", offsets, offset_dtype.size(), count + 1, Read)?;
            match &mut problem.selection {
                Selection::TopK(topk) => {
                    require!(
                        !values.is_null() || !indices.is_null(),
                        "values and indices are both null; give at least one"
                    );
                    let index_size = topk.index_dtype.size();
                    topk.rows.address = input;
                    topk.values = placement.optional("values", values, size, results, Write)?;
                    topk.indices = placement.optional("indices", indices, index_size, results, Write)?;
                }
                Selection::Select(select) => {
                    require!(
                        indices.is_null() || !select.target.interpolates(),
                        "a value between two elements has no index; pass null indices, unless for the lower \
                         median or with FERROSTAT_QUANTILE_ELEMENTS"
                    );
                    let (size, index_size) = (select.value_dtype().size(), select.index_dtype.size());
                    select.rows.address = input;
                    select.values = placement.required("values", values, size, results, Write)?;
                    select.indices = placement.optional("indices", indices, index_size, results, Write)?;
                }
            }
        }
        Ok(Call { problem: Problem::Segments(problem), placement })
    }

    /// # Safety
    /// `fill` is null, or points to one element of the values' type.
    unsafe fn select(
        self,
        target: Target,
        fill: *const c_void,
        pointers: Option<[*const c_void; 4]>,
    ) -> Result<Call> {
        let values_f64 = self.has(FERROSTAT_VALUES_F64);
        require!(
            target.interpolates() || !values_f64,
            "the lower median has the input's type; FERROSTAT_VALUES_F64 needs FERROSTAT_MEDIAN_MEAN"
        );
        let nan = if self.has(FERROSTAT_SKIP_NAN) { NanRule::Skipped } else { NanRule::Spreads };
        let (rows, index_dtype) = (self.rows, index_dtype(self.flags, self.rows.n())?);
        let select = Select { rows, target, nan, values: 0, values_f64, indices: 0, index_dtype };
        let dtype = select.value_dtype();
        if !fill.is_null() {
            crate::cuda::refuse_device_memory("fill", fill.addr())?;
        }
        // SAFETY: passed on from the caller.
        let fill = match unsafe { descriptor::array("fill", fill.cast::<u8>(), dtype.size() as usize) }? {
            Some(bytes) => bytes.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte)),
            None => match dtype {
                DType::F16 => 0x7e00,
                DType::BF16 => 0x7fc0,
                DType::F32 => 0x7fc0_0000,
                DType::F64 => 0x7ff8 << 48,
                _ => 0,
            },
        };
        self.call(Selection::Select(select), fill, pointers)
    }
}

pub(super) unsafe fn check_topk(
    desc: *const ferrostat_segment_topk_desc,
    pointers: Option<[*const c_void; 4]>,
) -> Result<Call> {
    // SAFETY: the caller vouches for the descriptor and its arrays.
    let (desc, input) = unsafe { read!(desc) };
    require!((0..=1 << 48).contains(&desc.k), "k is {}; it must be from 0 to 2^48", desc.k);
    let topk = TopK {
        rows: input.rows,
        k: desc.k as u64,
        inner: input.rows.count(),
        smallest: input.has(FERROSTAT_TOPK_SMALLEST),
        sorted: !input.has(FERROSTAT_TOPK_UNSORTED),
        by_magnitude: input.has(FERROSTAT_TOPK_BY_MAGNITUDE),
        lengths: 0,
        length_dtype: DType::I64,
        values: 0,
        indices: 0,
        index_dtype: index_dtype(desc.flags, input.rows.n())?,
    };
    input.call(Selection::TopK(topk), 0, pointers)
}

pub(super) unsafe fn check_median(
    desc: *const ferrostat_segment_median_desc,
    pointers: Option<[*const c_void; 4]>,
) -> Result<Call> {
    // SAFETY: the caller vouches for the descriptor and what it points to.
    unsafe {
        let (desc, input) = read!(desc);
        let target = if input.has(FERROSTAT_MEDIAN_MEAN) { Target::MeanMedian } else { Target::LowerMedian };
        input.select(target, desc.fill, pointers)
    }
}

pub(super) unsafe fn check_quantile(
    desc: *const ferrostat_segment_quantile_desc,
    pointers: Option<[*const c_void; 5]>,
) -> Result<Call> {
    let q = pointers.map(|[_, _, q, ..]| q);
    let pointers = pointers.map(|[input, offsets, _, values, indices]| [input, offsets, values, indices]);
    // SAFETY: the caller vouches for the descriptor, what it points to, and q. Zeros are a valid descriptor.
    unsafe {
        let (desc, mut input) = read!(desc);
        let of_rows = select::ferrostat_quantile_desc {
            flags: desc.flags,
            q_count: desc.q_count,
            q_dtype: desc.q_dtype,
            q_memory: desc.q_memory,
            interpolation: desc.interpolation,
            ..std::mem::zeroed()
        };
        // The precision of positions is the one for short rows, which the back ends lift for a long segment.
        let short = Rows { reduced: Default::default(), ..input.rows };
        let quantiles = select::quantiles(&of_rows, q, &short, &mut input.placement)?;
        input.select(Target::Quantiles(quantiles), desc.fill, pointers)
    }
}

/// The bytes of workspace that ferrostat_segment_topk needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_segment_topk_workspace(
    desc: *const ferrostat_segment_topk_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::query(bytes, || check_topk(desc, None)) }
}

/// Writes the best k of each segment, best first. `values` and `indices` are dense: `segments`, k, then the shape
/// without its first axis. One of them may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_segment_topk(
    desc: *const ferrostat_segment_topk_desc,
    input: *const c_void,
    offsets: *const c_void,
    values: *mut c_void,
    indices: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers = Some([input, offsets, values, indices]);
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check_topk(desc, pointers)) }
}

/// The bytes of workspace that ferrostat_segment_median needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_segment_median_workspace(
    desc: *const ferrostat_segment_median_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::query(bytes, || check_median(desc, None)) }
}

/// Writes the median of each segment. `values` and `indices` are dense: `segments`, then the shape without its
/// first axis. An index is the lowest in its segment that holds the value. `indices` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_segment_median(
    desc: *const ferrostat_segment_median_desc,
    input: *const c_void,
    offsets: *const c_void,
    values: *mut c_void,
    indices: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers = Some([input, offsets, values, indices]);
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check_median(desc, pointers)) }
}

/// The bytes of workspace that ferrostat_segment_quantile needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_segment_quantile_workspace(
    desc: *const ferrostat_segment_quantile_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::query(bytes, || check_quantile(desc, None)) }
}

/// Writes each q's quantile of each segment. `values` is dense: `q_count`, `segments`, then the shape without its
/// first axis. Its type is as for ferrostat_quantile. `indices` is null, or with FERROSTAT_QUANTILE_ELEMENTS may get
/// the lowest index in its segment that holds each value, laid out as `values`. A q in CUDA memory that is outside
/// [0, 1] gives the index -1.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_segment_quantile(
    desc: *const ferrostat_segment_quantile_desc,
    input: *const c_void,
    offsets: *const c_void,
    q: *const c_void,
    values: *mut c_void,
    indices: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers = Some([input, offsets, q, values, indices]);
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check_quantile(desc, pointers)) }
}
