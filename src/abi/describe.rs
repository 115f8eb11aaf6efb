//! A call's launches as data, for callers that load and launch the kernels themselves.

use super::status::{ferrostat_status, guard};
use super::types::unknown;
use super::{batchnorm, descriptor, filter, segment, select, topk};
use crate::cuda;
use crate::error::Result;
use crate::problem::Stage;
use std::ffi::{c_char, c_void};

/// Names a function for ferrostat_describe: one of FERROSTAT_OPERATION_*.
pub type ferrostat_operation = i32;
pub const FERROSTAT_OPERATION_TOPK: ferrostat_operation = 1;
pub const FERROSTAT_OPERATION_MEDIAN: ferrostat_operation = 2;
pub const FERROSTAT_OPERATION_KTHVALUE: ferrostat_operation = 3;
pub const FERROSTAT_OPERATION_QUANTILE: ferrostat_operation = 4;
pub const FERROSTAT_OPERATION_BATCHNORM_FORWARD: ferrostat_operation = 5;
pub const FERROSTAT_OPERATION_BATCHNORM_BACKWARD: ferrostat_operation = 6;
pub const FERROSTAT_OPERATION_BATCHNORM_STATISTICS: ferrostat_operation = 7;
pub const FERROSTAT_OPERATION_BATCHNORM_MERGE: ferrostat_operation = 8;
pub const FERROSTAT_OPERATION_BATCHNORM_APPLY: ferrostat_operation = 9;
pub const FERROSTAT_OPERATION_BATCHNORM_BACKWARD_REDUCE: ferrostat_operation = 10;
pub const FERROSTAT_OPERATION_BATCHNORM_BACKWARD_APPLY: ferrostat_operation = 11;
pub const FERROSTAT_OPERATION_RANK_FILTER: ferrostat_operation = 12;
pub const FERROSTAT_OPERATION_MOVING_MEDIAN: ferrostat_operation = 13;
pub const FERROSTAT_OPERATION_SEGMENT_TOPK: ferrostat_operation = 14;
pub const FERROSTAT_OPERATION_SEGMENT_MEDIAN: ferrostat_operation = 15;
pub const FERROSTAT_OPERATION_SEGMENT_QUANTILE: ferrostat_operation = 16;

/// One kernel launch. Names and parameters are private to a build, so ask for them and do not store them.
#[repr(C)]
pub struct ferrostat_launch {
    /// The library's sizeof this struct, which only grows at the end.
    pub struct_size: u32,
    /// Dynamic shared memory, at most 48 KB.
    pub shared_bytes: u32,
    pub grid: [u32; 3],
    pub block: [u32; 3],
    /// The kernel is in the installed file share/ferrostat/kernels/<module>.fatbin.
    pub module: *const c_char,
    pub kernel: *const c_char,
    /// The bytes of the kernel's only parameter, a struct passed by value.
    pub parameters: *const c_void,
    pub parameter_bytes: usize,
}

/// Gets one launch, which is valid until it returns. It must not throw or jump out.
pub type ferrostat_launch_visitor =
    Option<unsafe extern "C" fn(launch: *const ferrostat_launch, context: *mut c_void)>;

fn exactly<const N: usize>(pointers: &[*const c_void]) -> Result<Option<[*const c_void; N]>> {
    require!(pointers.len() == N, "pointer_count is {}; this operation takes {N}", pointers.len());
    Ok(pointers.try_into().ok())
}

/// Visits, in order, the launches that an operation would make with FERROSTAT_PORTABLE. Running them on one
/// stream gives its result. `desc` is the operation's descriptor, for CUDA memory, and `pointers` are its
/// arguments between the descriptor and the workspace. Nothing is launched, and no driver is needed.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ferrostat_describe(
    operation: ferrostat_operation,
    desc: *const c_void,
    pointers: *const *const c_void,
    pointer_count: usize,
    workspace: *mut c_void,
    workspace_bytes: usize,
    visit: ferrostat_launch_visitor,
    context: *mut c_void,
) -> ferrostat_status {
    guard(|| {
        let visit = visit.ok_or_else(|| error!(Invalid, "visit is null"))?;
        require!(!pointers.is_null(), "pointers is null");
        require!(pointer_count <= 6, "pointer_count is {pointer_count}; no operation takes more than 6");
        // SAFETY: the caller vouches for the array, the descriptor and what that points to.
        let mut call = unsafe {
            let pointers = descriptor::array("pointers", pointers, pointer_count)?.unwrap_or_default();
            let three = || exactly(pointers);
            let stage = |stage| batchnorm::check(desc.cast(), stage, pointers);
            match operation {
                FERROSTAT_OPERATION_TOPK => topk::check(desc.cast(), three()?),
                FERROSTAT_OPERATION_MEDIAN => select::check_median(desc.cast(), three()?),
                FERROSTAT_OPERATION_KTHVALUE => select::check_kthvalue(desc.cast(), three()?),
                FERROSTAT_OPERATION_QUANTILE => select::check_quantile(desc.cast(), three()?),
                FERROSTAT_OPERATION_BATCHNORM_FORWARD => stage(Stage::Forward),
                FERROSTAT_OPERATION_BATCHNORM_BACKWARD => stage(Stage::Backward),
                FERROSTAT_OPERATION_BATCHNORM_STATISTICS => stage(Stage::Statistics),
                FERROSTAT_OPERATION_BATCHNORM_MERGE => stage(Stage::Merge),
                FERROSTAT_OPERATION_BATCHNORM_APPLY => stage(Stage::Apply),
                FERROSTAT_OPERATION_BATCHNORM_BACKWARD_REDUCE => stage(Stage::BackwardReduce),
                FERROSTAT_OPERATION_BATCHNORM_BACKWARD_APPLY => stage(Stage::BackwardApply),
                FERROSTAT_OPERATION_RANK_FILTER => filter::check_rank_filter(desc.cast(), three()?),
                FERROSTAT_OPERATION_MOVING_MEDIAN => {
                    filter::check_moving_median(desc.cast(), exactly(pointers)?)
                }
                FERROSTAT_OPERATION_SEGMENT_TOPK => segment::check_topk(desc.cast(), exactly(pointers)?),
                FERROSTAT_OPERATION_SEGMENT_MEDIAN => segment::check_median(desc.cast(), exactly(pointers)?),
                FERROSTAT_OPERATION_SEGMENT_QUANTILE => {
                    segment::check_quantile(desc.cast(), exactly(pointers)?)
                }
                _ => Err(unknown("operation", operation, "a FERROSTAT_OPERATION_*")),
            }
        }?;
        require!(call.placement.on_cuda, "memory is FERROSTAT_MEMORY_HOST, and such a call has no launches");
        let workspace = call.workspace(workspace, workspace_bytes)?;
        if call.problem.is_empty() {
            return Ok(());
        }
        for launch in cuda::portable_plan(&call.problem, workspace)? {
            let described = ferrostat_launch {
                struct_size: size_of::<ferrostat_launch>() as u32,
                shared_bytes: launch.shared_bytes,
                grid: [launch.blocks, 1, 1],
                block: [launch.threads, 1, 1],
                module: launch.kernel.module_name().as_ptr(),
                kernel: launch.kernel.name().as_ptr(),
                parameters: launch.parameters.as_ptr().cast(),
                parameter_bytes: launch.parameters.len(),
            };
            // SAFETY: the caller vouches for its function, and `described` outlives the call.
            unsafe { visit(&described, context) };
        }
        Ok(())
    })
}
