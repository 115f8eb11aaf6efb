//! Median, k-th value and quantile.

use super::call::{self, Call, Placement};
use super::descriptor::{self, Descriptor};
use super::status::ferrostat_status;
use super::types::*;
use super::weights;
use crate::cuda::{LONGEST_ROW_WITH_NEIGHBOURS, MOST_VALUES_WITH_NEIGHBOURS};
use crate::error::Result;
use crate::problem::Access::{Read, Write};
use crate::problem::{DType, Interpolation, NanRule, Neighbours, Problem, Quantiles, Rows, Select, Target};
use std::ffi::c_void;
use std::ptr::with_exposed_provenance;

/// Median flag: the mean of the two middle values, as in NumPy, not the lower one, as in PyTorch.
/// Integers then give float64, and there are no indices.
pub const FERROSTAT_MEDIAN_MEAN: u32 = 0x1000;

/// Quantile flag, for the interpolations lower, higher, nearest, inverted CDF and closest observation: the values
/// have the input's type, so that 64-bit integers stay exact. A q in CUDA memory that is outside [0, 1] then gives
/// the greatest integer.
pub const FERROSTAT_QUANTILE_ELEMENTS: u32 = 0x2000;

/// What a quantile is when its position lies between two values: one of FERROSTAT_INTERPOLATION_*.
pub type ferrostat_interpolation = i32;
pub const FERROSTAT_INTERPOLATION_LINEAR: ferrostat_interpolation = 0;
pub const FERROSTAT_INTERPOLATION_LOWER: ferrostat_interpolation = 1;
pub const FERROSTAT_INTERPOLATION_HIGHER: ferrostat_interpolation = 2;
/// Halfway, the value of even rank.
pub const FERROSTAT_INTERPOLATION_NEAREST: ferrostat_interpolation = 3;
pub const FERROSTAT_INTERPOLATION_MIDPOINT: ferrostat_interpolation = 4;
/// This one and those below are NumPy's methods of the same names. They count the sorted values from 1 to n,
/// and a position outside that takes the nearer end. This one is the value at the ceiling of n * q.
pub const FERROSTAT_INTERPOLATION_INVERTED_CDF: ferrostat_interpolation = 5;
/// The same, but where n * q is whole, halfway to the next value.
pub const FERROSTAT_INTERPOLATION_AVERAGED_INVERTED_CDF: ferrostat_interpolation = 6;
/// The value nearest to n * q, and halfway the even one.
pub const FERROSTAT_INTERPOLATION_CLOSEST_OBSERVATION: ferrostat_interpolation = 7;
/// Linear, at n * q.
pub const FERROSTAT_INTERPOLATION_INTERPOLATED_INVERTED_CDF: ferrostat_interpolation = 8;
/// Linear, at n * q + 1/2.
pub const FERROSTAT_INTERPOLATION_HAZEN: ferrostat_interpolation = 9;
/// Linear, at (n + 1) * q.
pub const FERROSTAT_INTERPOLATION_WEIBULL: ferrostat_interpolation = 10;
/// Linear, at (n + 1/3) * q + 1/3.
pub const FERROSTAT_INTERPOLATION_MEDIAN_UNBIASED: ferrostat_interpolation = 11;
/// Linear, at (n + 1/4) * q + 3/8.
pub const FERROSTAT_INTERPOLATION_NORMAL_UNBIASED: ferrostat_interpolation = 12;

/// The median over some axes. The values that are reduced together form a row, in row-major order.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrostat_median_desc {
    pub struct_size: u32,
    /// FERROSTAT_MEDIAN_MEAN, FERROSTAT_SKIP_NAN, FERROSTAT_VALUES_F64, FERROSTAT_INDICES_I32 and
    /// FERROSTAT_PORTABLE.
    pub flags: u32,
    pub memory: ferrostat_memory,
    pub dtype: ferrostat_dtype,
    /// The most CPU threads to use on host memory, or 0 for one on each core.
    pub threads: i32,
    pub ndim: i32,
    pub shape: *const i64,
    pub strides: *const i64,
    /// Bit i reduces axis i, and 0 reduces them all. No reduced axis may be empty.
    pub axes: u64,
}

/// The k-th smallest value over some axes. NaN ranks last, and does not spread.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrostat_kthvalue_desc {
    pub struct_size: u32,
    /// FERROSTAT_INDICES_I32 and FERROSTAT_PORTABLE.
    pub flags: u32,
    pub memory: ferrostat_memory,
    pub dtype: ferrostat_dtype,
    /// The most CPU threads to use on host memory, or 0 for one on each core.
    pub threads: i32,
    pub ndim: i32,
    pub shape: *const i64,
    pub strides: *const i64,
    /// Bit i reduces axis i, and 0 reduces them all. No reduced axis may be empty.
    pub axes: u64,
    /// From 1 to the length of a row.
    pub k: i64,
}

/// Quantiles over some axes. Among n values the position of q is q * (n - 1), unless the interpolation has its
/// own, in float64. For float32 q and rows of at most 2^24 the product of q and the count is rounded to float32, as
/// in PyTorch. Between a finite value and an infinity the result is the infinity, and between -infinity and
/// +infinity it is NaN.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct ferrostat_quantile_desc {
    pub struct_size: u32,
    /// FERROSTAT_SKIP_NAN, FERROSTAT_VALUES_F64, FERROSTAT_QUANTILE_ELEMENTS and FERROSTAT_PORTABLE.
    pub flags: u32,
    pub memory: ferrostat_memory,
    pub dtype: ferrostat_dtype,
    /// The most CPU threads to use on host memory, or 0 for one on each core.
    pub threads: i32,
    pub ndim: i32,
    pub shape: *const i64,
    pub strides: *const i64,
    /// Bit i reduces axis i, and 0 reduces them all. No reduced axis may be empty.
    pub axes: u64,
    /// At most 2^24.
    pub q_count: i32,
    /// FERROSTAT_F32 or FERROSTAT_F64.
    pub q_dtype: ferrostat_dtype,
    /// FERROSTAT_MEMORY_HOST, or the same as `memory`. Host q are read before the call returns, and one
    /// outside [0, 1] is an error. Such a q in CUDA memory gives NaN.
    pub q_memory: ferrostat_memory,
    pub interpolation: ferrostat_interpolation,
    /// Optional, for derivatives. It gets the index in its row of the element that a stable sort puts at the floor
    /// of each position, laid out as `values`, and then of each one at the ceiling. An interpolation that picks a value
    /// rounds the position first. Where NaNs make the result NaN, both have the last rank, or with FERROSTAT_SKIP_NAN
    /// the first. On CUDA, a row may then have at most 2^32 - 2^16 values, and the input 2^37.
    pub neighbours: *mut i64,
    /// Given together with `neighbours`. It gets the share of each in its result, which is the derivative by it.
    pub weights: *mut f64,
    /// Optional: a weight for each element of the input, in the same memory. It needs
    /// FERROSTAT_INTERPOLATION_INVERTED_CDF, and no `neighbours`. The quantile is the least value up to which the
    /// weights have a positive sum whose share of the row's total, rounded to `q_dtype`, is at least q. The sums are
    /// exact, once each weight is rounded up: in a row of up to 2^30, by less than 2^-61 of the total. A row's weights
    /// must be finite, none negative, and not all zero, but a skipped NaN may have any that is not negative. Others are
    /// an error in host memory. In CUDA memory they give their row NaN, or the greatest integer with
    /// FERROSTAT_QUANTILE_ELEMENTS.
    pub input_weights: *const c_void,
    /// Their strides for the input's shape, or null if they are dense. A stride of 0 repeats them along its axis.
    pub input_weight_strides: *const i64,
    /// Any type, or 0 for no weights.
    pub input_weight_dtype: ferrostat_dtype,
    /// Must be 0.
    pub reserved: i32,
}

// SAFETY: integers and raw pointers only.
unsafe impl Descriptor for ferrostat_median_desc {
    const NAME: &str = "ferrostat_median_desc";
    const FIRST_SIZE: usize = 48;
    const FLAGS: u32 = FERROSTAT_PORTABLE
        | FERROSTAT_INDICES_I32
        | FERROSTAT_SKIP_NAN
        | FERROSTAT_MEDIAN_MEAN
        | FERROSTAT_VALUES_F64;
}

// SAFETY: integers and raw pointers only.
unsafe impl Descriptor for ferrostat_kthvalue_desc {
    const NAME: &str = "ferrostat_kthvalue_desc";
    const FIRST_SIZE: usize = 56;
    const FLAGS: u32 = FERROSTAT_PORTABLE | FERROSTAT_INDICES_I32;
}

// SAFETY: integers and raw pointers only.
unsafe impl Descriptor for ferrostat_quantile_desc {
    const NAME: &str = "ferrostat_quantile_desc";
    const FIRST_SIZE: usize = 64;
    const FLAGS: u32 =
        FERROSTAT_PORTABLE | FERROSTAT_SKIP_NAN | FERROSTAT_VALUES_F64 | FERROSTAT_QUANTILE_ELEMENTS;
}

/// The fields that all three descriptors start with, which are the median's.
macro_rules! shared_fields {
    ($desc:ident) => {
        ferrostat_median_desc {
            struct_size: $desc.struct_size,
            flags: $desc.flags,
            memory: $desc.memory,
            dtype: $desc.dtype,
            threads: $desc.threads,
            ndim: $desc.ndim,
            shape: $desc.shape,
            strides: $desc.strides,
            axes: $desc.axes,
        }
    };
}

/// Checks what the three share. `pointers` are the input, values and indices, or `None` for a workspace
/// query. `target` checks the rest, given the rows.
unsafe fn check(
    desc: &ferrostat_median_desc,
    pointers: Option<[*const c_void; 3]>,
    target: impl FnOnce(&Rows, &mut Placement) -> Result<Target>,
) -> Result<Call> {
    // SAFETY: the caller vouches for the descriptor's arrays.
    let (shape, strides) = unsafe {
        let shape = descriptor::shape(desc.ndim, desc.shape)?;
        (shape, descriptor::strides("strides", &shape, desc.strides)?)
    };
    let mut placement = Placement::new(desc.memory, desc.flags, desc.threads)?;
    let (axes, ndim) = (desc.axes, desc.ndim);
    require!(
        axes >> ndim.max(1) == 0,
        "axes is {axes:#b}, which names an axis past the {ndim} that there are"
    );
    let axes = if axes == 0 { u32::MAX } else { axes as u32 };
    let rows = Rows::new(dtype("dtype", desc.dtype)?, &shape, &strides, axes);
    require!(
        rows.n() > 0,
        "a reduced axis of shape {:?} is empty, so there is nothing to select",
        shape.extents()
    );
    let target = target(&rows, &mut placement)?;
    let results = rows.count().saturating_mul(target.count());
    if results > 1 << 48 {
        return Err(error!(Unsupported, "q_count is {}, which gives more than 2^48 results", target.count()));
    }
    let nan = match target {
        Target::Rank(_) => NanRule::RanksLast,
        _ if desc.flags & FERROSTAT_SKIP_NAN != 0 => NanRule::Skipped,
        _ => NanRule::Spreads,
    };
    let index_dtype = index_dtype(desc.flags, rows.n())?;
    let values_f64 = desc.flags & FERROSTAT_VALUES_F64 != 0;
    require!(
        target.interpolates() || !values_f64,
        "the lower median has the input's type; FERROSTAT_VALUES_F64 needs FERROSTAT_MEDIAN_MEAN"
    );
    let mut select = Select { rows, target, nan, values: 0, values_f64, indices: 0, index_dtype };
    if let Some([input, values, indices]) = pointers.filter(|_| results > 0) {
        select.rows.address =
            placement.tensor("input", input, rows.dtype.size(), (&shape, &strides), Read)?;
        select.values = placement.required("values", values, select.value_dtype().size(), results, Write)?;
        select.indices = placement.optional("indices", indices, index_dtype.size(), results, Write)?;
        if let Some(Neighbours { indices, weights }) = select.neighbours() {
            placement.required(
                "neighbours",
                with_exposed_provenance::<i64>(indices),
                8,
                2 * results,
                Write,
            )?;
            placement.required("weights", with_exposed_provenance::<f64>(weights), 8, 2 * results, Write)?;
        } else if select.indices == 0 {
            select.rows.forget_order();
        } else {
            require!(
                !select.target.interpolates(),
                "a mean has no index; with FERROSTAT_MEDIAN_MEAN pass null indices"
            );
        }
    }
    Ok(Call { problem: Problem::Select(select), placement })
}

pub(super) unsafe fn check_median(
    desc: *const ferrostat_median_desc,
    pointers: Option<[*const c_void; 3]>,
) -> Result<Call> {
    // SAFETY: the caller vouches for the descriptor and its arrays.
    unsafe {
        let desc = descriptor::read(desc)?;
        let mean = desc.flags & FERROSTAT_MEDIAN_MEAN != 0;
        check(&desc, pointers, |_, _| Ok(if mean { Target::MeanMedian } else { Target::LowerMedian }))
    }
}

pub(super) unsafe fn check_kthvalue(
    desc: *const ferrostat_kthvalue_desc,
    pointers: Option<[*const c_void; 3]>,
) -> Result<Call> {
    // SAFETY: the caller vouches for the descriptor and its arrays.
    unsafe {
        let desc = descriptor::read(desc)?;
        check(&shared_fields!(desc), pointers, |rows, _| {
            let (k, n) = (desc.k, rows.n());
            require!((1..=n as i64).contains(&k), "k is {k}; it must be from 1 to {n}, the length of a row");
            Ok(Target::Rank(k as u64 - 1))
        })
    }
}

pub(super) unsafe fn check_quantile(
    desc: *const ferrostat_quantile_desc,
    pointers: Option<[*const c_void; 3]>,
) -> Result<Call> {
    let q = pointers.map(|[_, q, _]| q);
    let pointers = pointers.map(|[input, _, values]| [input, values, std::ptr::null()]);
    // SAFETY: the caller vouches for the descriptor, its arrays and q.
    unsafe {
        let desc = descriptor::read(desc)?;
        let mut call = check(&shared_fields!(desc), pointers, |rows, placement| {
            quantiles(&desc, q, rows, placement).map(Target::Quantiles)
        })?;
        weights::add(&desc, pointers.map(|[input, ..]| input), &mut call)?;
        Ok(call)
    }
}

fn neighbours(desc: &ferrostat_quantile_desc, rows: &Rows, on_cuda: bool) -> Result<Option<Neighbours>> {
    let (indices, weights) = (desc.neighbours.expose_provenance(), desc.weights.expose_provenance());
    require!(
        (indices == 0) == (weights == 0),
        "only one of neighbours and weights is null; give both or neither"
    );
    let (count, n) = (rows.count(), rows.n());
    if indices != 0 && on_cuda && (n > LONGEST_ROW_WITH_NEIGHBOURS || count * n > MOST_VALUES_WITH_NEIGHBOURS)
    {
        return Err(error!(
            Unsupported,
            "neighbours is given for {count} rows of {n}; on CUDA the limits are 2^32 - 2^16 values in a row, \
             and 2^37 in all"
        ));
    }
    Ok((indices != 0).then_some(Neighbours { indices, weights }))
}

pub(super) unsafe fn quantiles(
    desc: &ferrostat_quantile_desc,
    q: Option<*const c_void>,
    rows: &Rows,
    placement: &mut Placement,
) -> Result<Quantiles> {
    let count = desc.q_count;
    require!((0..=1 << 24).contains(&count), "q_count is {count}; it must be from 0 to 2^24");
    let dtype = dtype("q_dtype", desc.q_dtype)?;
    require!(
        matches!(dtype, DType::F32 | DType::F64),
        "q_dtype is {dtype:?}; use FERROSTAT_F32 or FERROSTAT_F64"
    );
    let on_cuda = is_cuda("q_memory", desc.q_memory)?;
    require!(
        placement.on_cuda || !on_cuda,
        "q_memory is CUDA, but the input is host memory; copy q to the host"
    );
    let interpolation = match desc.interpolation {
        FERROSTAT_INTERPOLATION_LINEAR => Interpolation::Linear,
        FERROSTAT_INTERPOLATION_LOWER => Interpolation::Lower,
        FERROSTAT_INTERPOLATION_HIGHER => Interpolation::Higher,
        FERROSTAT_INTERPOLATION_NEAREST => Interpolation::Nearest,
        FERROSTAT_INTERPOLATION_MIDPOINT => Interpolation::Midpoint,
        FERROSTAT_INTERPOLATION_INVERTED_CDF => Interpolation::InvertedCdf,
        FERROSTAT_INTERPOLATION_AVERAGED_INVERTED_CDF => Interpolation::AveragedInvertedCdf,
        FERROSTAT_INTERPOLATION_CLOSEST_OBSERVATION => Interpolation::ClosestObservation,
        FERROSTAT_INTERPOLATION_INTERPOLATED_INVERTED_CDF => Interpolation::InterpolatedInvertedCdf,
        FERROSTAT_INTERPOLATION_HAZEN => Interpolation::Hazen,
        FERROSTAT_INTERPOLATION_WEIBULL => Interpolation::Weibull,
        FERROSTAT_INTERPOLATION_MEDIAN_UNBIASED => Interpolation::MedianUnbiased,
        FERROSTAT_INTERPOLATION_NORMAL_UNBIASED => Interpolation::NormalUnbiased,
        other => return Err(unknown("interpolation", other, "a FERROSTAT_INTERPOLATION_*")),
    };
    let gives_elements = desc.flags & FERROSTAT_QUANTILE_ELEMENTS != 0;
    require!(
        !gives_elements || (interpolation.picks_element() && desc.flags & FERROSTAT_VALUES_F64 == 0),
        "flags has FERROSTAT_QUANTILE_ELEMENTS; use the interpolation lower, higher, nearest, \
         inverted CDF or closest observation, without FERROSTAT_VALUES_F64"
    );
    let single_precision = dtype == DType::F32 && rows.n() <= 1 << 24;
    let mut quantiles = Quantiles {
        count: count as u64,
        on_host: !on_cuda,
        host: Vec::new(),
        device: 0,
        dtype,
        single_precision,
        interpolation,
        gives_elements,
        neighbours: neighbours(desc, rows, placement.on_cuda)?,
        weights: None,
    };
    let Some(q) = q.filter(|_| count > 0) else { return Ok(quantiles) };
    if on_cuda {
        quantiles.device = placement.required("q", q, dtype.size(), quantiles.count, Read)?;
        return Ok(quantiles);
    }
    require!(!q.is_null(), "q is null, but q_count is {count}");
    crate::cuda::refuse_device_memory("q", q.addr())?;
    let count = count as usize;
    quantiles
        .host
        .try_reserve_exact(count)
        .map_err(|_| error!(OutOfMemory, "no memory to copy {count} q"))?;
    // SAFETY: the caller vouches for `q_count` values of `q_dtype` in host memory.
    unsafe {
        if dtype == DType::F32 {
            let given = descriptor::array("q", q.cast::<f32>(), count)?.unwrap_or_default();
            quantiles.host.extend(given.iter().map(|&q| f64::from(q)));
        } else {
            quantiles.host.extend(descriptor::array("q", q.cast::<f64>(), count)?.unwrap_or_default());
        }
    }
    for (i, q) in quantiles.host.iter().enumerate() {
        require!((0.0..=1.0).contains(q), "q[{i}] is {q}; it must be in the range [0, 1]");
    }
    Ok(quantiles)
}

/// The bytes of workspace that ferrostat_median needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_median_workspace(
    desc: *const ferrostat_median_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::query(bytes, || check_median(desc, None)) }
}

/// Writes the median of each row. `values` and `indices` are dense, in the shape without the reduced axes.
/// An index is the lowest in its row that holds the value. `indices` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_median(
    desc: *const ferrostat_median_desc,
    input: *const c_void,
    values: *mut c_void,
    indices: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers = Some([input, values, indices]);
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check_median(desc, pointers)) }
}

/// The bytes of workspace that ferrostat_kthvalue needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_kthvalue_workspace(
    desc: *const ferrostat_kthvalue_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::query(bytes, || check_kthvalue(desc, None)) }
}

/// Writes the k-th smallest value of each row, with outputs as for ferrostat_median.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_kthvalue(
    desc: *const ferrostat_kthvalue_desc,
    input: *const c_void,
    values: *mut c_void,
    indices: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers = Some([input, values, indices]);
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check_kthvalue(desc, pointers)) }
}

/// The bytes of workspace that ferrostat_quantile needs.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_quantile_workspace(
    desc: *const ferrostat_quantile_desc,
    bytes: *mut usize,
) -> ferrostat_status {
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::query(bytes, || check_quantile(desc, None)) }
}

/// Writes each q's quantile of each row. `values` is dense: `q_count`, then the shape without the reduced
/// axes. It has the input's type, or float64 for integers and with FERROSTAT_VALUES_F64, but see
/// FERROSTAT_QUANTILE_ELEMENTS.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_quantile(
    desc: *const ferrostat_quantile_desc,
    input: *const c_void,
    q: *const c_void,
    values: *mut c_void,
    workspace: *mut c_void,
    workspace_bytes: usize,
    stream: ferrostat_stream,
) -> ferrostat_status {
    let pointers = Some([input, q, values]);
    // SAFETY: the caller vouches for its pointers.
    unsafe { call::run(workspace, workspace_bytes, stream, || check_quantile(desc, pointers)) }
}
