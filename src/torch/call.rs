//! A call into the C ABI on PyTorch's terms: its device, stream, threads, allocator and profiler.

use super::exception::{Exception, Outcome};
use super::shim::{self, Handle, shim};
use super::tensor::{Device, Tensor, out_of_memory};
use crate::abi::status::*;
use crate::abi::types::*;
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

/// A descriptor with the fields that every one starts with, and zeros for the rest.
macro_rules! describe {
    ($descriptor:ident, $input:expr) => {{
        let (memory, threads) = $crate::torch::call::place($input)?;
        $descriptor {
            struct_size: size_of::<$descriptor>() as u32,
            memory,
            dtype: $input.dtype.code,
            threads,
            ndim: $input.ndim() as i32,
            shape: $input.shape().as_ptr(),
            strides: $input.strides().as_ptr(),
            // SAFETY: a descriptor has only numbers and raw pointers.
            ..unsafe { std::mem::zeroed() }
        }
    }};
}
pub(super) use describe;

/// A descriptor's `memory` and `threads`.
pub fn place(input: &Tensor) -> Outcome<(ferrostat_memory, i32)> {
    Ok(match input.device {
        // SAFETY: it takes no argument but the answer.
        Device::Cpu => (FERROSTAT_MEMORY_HOST, unsafe { ask!(torch_get_num_threads()) }? as i32),
        Device::Cuda(_) => (FERROSTAT_MEMORY_CUDA, 0),
    })
}

pub fn check(status: ferrostat_status) -> Outcome<()> {
    // SAFETY: the text is a C string, and lasts until this thread's next failure.
    let cause = || unsafe { CStr::from_ptr(ferrostat_last_error()) }.to_string_lossy();
    Err(match status {
        FERROSTAT_OK => return Ok(()),
        FERROSTAT_ERROR_UNSUPPORTED => refusal!(NotImplemented, "ferrostat: {}", cause()),
        FERROSTAT_ERROR_OUT_OF_MEMORY => failure!(OutOfMemory, "ferrostat: {}", cause()),
        FERROSTAT_ERROR_CUDA | FERROSTAT_ERROR_INTERNAL => failure!(Runtime, "ferrostat: {}", cause()),
        _ => refusal!(Runtime, "ferrostat: {}", cause()),
    })
}

/// Hands a handle back to PyTorch when it is dropped.
struct Held(Handle, unsafe extern "C" fn(Handle) -> i32);

impl Drop for Held {
    fn drop(&mut self) {
        // SAFETY: the function is the one that ends such a handle.
        unsafe { self.1(self.0) };
    }
}

pub type Query<Desc> = unsafe extern "C" fn(*const Desc, *mut usize) -> ferrostat_status;

pub fn size<Desc>(query: Query<Desc>, desc: &Desc) -> Outcome<usize> {
    let mut bytes = 0;
    // SAFETY: a query reads the descriptor and its arrays, which `describe` took from a live tensor.
    check(unsafe { query(desc, &mut bytes) }).map(|()| bytes)
}

/// Calls `function` with a workspace, its size and the current stream. The profiler shows it under `name`.
pub fn run<Desc>(
    name: &'static CStr,
    device: Device,
    query: Query<Desc>,
    desc: &Desc,
    function: impl FnOnce(*mut c_void, usize, ferrostat_stream) -> ferrostat_status,
) -> Outcome<()> {
    // SAFETY: the pointers are to locals and a static string, and each handle is held with its own ending.
    unsafe {
        let record = ask!(aoti_record_function_start(name.as_ptr(), null_mut(), std::ptr::null(), 0))?;
        let _record = Held(record, shim().aoti_record_function_end);
        let Device::Cuda(index) = device else {
            return check(crate::cpu::with_team(team, || function(null_mut(), 0, null_mut())));
        };
        let cuda = shim::cuda().ok_or_else(|| refusal!(NotImplemented, "ferrostat needs an NVIDIA GPU"))?;
        let _guard = if ask!(aoti_torch_get_current_device_index())? == index {
            None
        } else {
            Some(Held(ask!(aoti_torch_create_device_guard(index))?, shim().aoti_torch_delete_device_guard))
        };
        let (bytes, mut workspace, mut stream) = (size(query, desc)?, null_mut(), null_mut());
        if (cuda.aoti_torch_get_current_cuda_stream)(index, &mut stream) != 0 {
            return Err(no_stream(device));
        }
        if bytes != 0 && (cuda.aoti_torch_cuda_caching_allocator_raw_alloc)(bytes as u64, &mut workspace) != 0
        {
            return Err(out_of_memory(bytes as u128, device));
        }
        // The allocator hands it out again only for later work on this stream.
        let _workspace =
            (bytes != 0).then(|| Held(workspace, cuda.aoti_torch_cuda_caching_allocator_raw_delete));
        // PyTorch knows each tensor's device, and the callers have compared them.
        check(crate::cuda::with_known_buffers(|| function(workspace, bytes, stream.cast())))
    }
}

/// If PyTorch fails to run it, the calling thread does the work afterwards.
fn team(threads: usize, mut work: &(dyn Fn(usize) + Sync)) {
    unsafe extern "C" fn member(number: i64, _: i64, work: Handle) {
        // SAFETY: it is the reference below, which outlives the loop.
        unsafe { (*work.cast::<&(dyn Fn(usize) + Sync)>())(number as usize) }
    }
    // SAFETY: `member` gets what it expects, and the work catches its own panics.
    unsafe { (shim().torch_parallel_for)(0, threads as i64, 1, member, (&raw mut work).cast()) };
}

fn no_stream(device: Device) -> Exception {
    failure!(Runtime, "PyTorch has no current stream for {device}")
}
