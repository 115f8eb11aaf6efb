//! The operations on CUDA memory: plan the launches, load their kernels, and enqueue them.

mod device;
mod driver;
mod kernels;
mod params;
mod plan;
mod target;
#[cfg(test)]
mod tests;

pub use kernels::TARGETS;
pub use plan::{LONGEST_ROW_WITH_NEIGHBOURS, MOST_VALUES_WITH_NEIGHBOURS, Workspace};

use crate::error::{Error, Result};
use crate::problem::{Buffer, Problem};
use cudarc::driver::sys::CUstream;
use device::Device;
use driver::{Driver, Memory};
use once_cell::sync::Lazy;
use plan::{Gpu, Launch};
use std::cell::Cell;

fn is_set(variable: &str) -> bool {
    std::env::var_os(variable).is_some_and(|value| !value.is_empty() && value != "0")
}

static ALWAYS_PORTABLE: Lazy<bool> = Lazy::new(|| is_set("FERROSTAT_PORTABLE"));
/// How many of each row's sampled brackets are placed to miss, so that tests reach the fallbacks.
static FORCED_MISSES: Lazy<u32> = Lazy::new(|| {
    const VARIABLE: &str = "FERROSTAT_FORCE_FALLBACK";
    if std::env::var_os(VARIABLE).is_some_and(|value| value == "2") { 2 } else { is_set(VARIABLE).into() }
});

/// The only strategy that may run, for tests and benchmarks.
static FORCED_STRATEGY: Lazy<Option<String>> = Lazy::new(|| {
    const VARIABLE: &str = "FERROSTAT_STRATEGY";
    std::env::var_os(VARIABLE).filter(|_| is_set(VARIABLE)).map(|name| name.to_string_lossy().into_owned())
});

thread_local! {
    static KNOWS_BUFFERS: Cell<bool> = const { Cell::new(false) };
}

/// For calls whose buffers are all known to be on the stream's device. Asking the driver takes as long as planning.
pub fn with_known_buffers<T>(calls: impl FnOnce() -> T) -> T {
    KNOWS_BUFFERS.set(true);
    let result = calls();
    KNOWS_BUFFERS.set(false);
    result
}

pub fn workspace_size(problem: &Problem) -> u64 {
    plan::workspace_size(problem, FORCED_STRATEGY.as_deref())
}

pub fn portable_plan(problem: &Problem, workspace: Workspace) -> Result<Vec<Launch>> {
    plan::plan(problem, &Gpu::PORTABLE, FORCED_STRATEGY.as_deref(), workspace)
}

/// Enqueues a problem that is not empty.
///
/// # Safety
/// The buffers have the sizes that the problem describes, the workspace is large enough, and the stream is live.
pub unsafe fn run(
    problem: &Problem,
    buffers: &[Buffer],
    workspace: Workspace,
    portable: bool,
    stream: CUstream,
) -> Result<()> {
    let driver = Driver::get()?;
    // SAFETY: the caller vouches for the stream.
    let _context =
        unsafe { driver.enter(stream, buffers.first().map(|buffer| (buffer.name, buffer.address))) }?;
    let device = Device::current(driver)?;
    let unknown = if KNOWS_BUFFERS.get() { &[] } else { buffers };
    for &Buffer { name, address, .. } in unknown {
        match driver.memory(address)? {
            // What a graph allocates has no memory behind it while the graph is captured.
            // SAFETY: the caller vouches for the stream.
            Memory::Unknown if !unsafe { driver.is_capturing(stream) } || cpu_can_read(address) => {
                return Err(not_cuda_memory(name, address));
            }
            Memory::Device { device: owner, .. } => require!(
                owner == device.ordinal,
                "{name} is on device {owner}, but the stream is on device {}; use one device for a call",
                device.ordinal
            ),
            _ => {}
        }
    }
    let enqueue = |launches: Vec<Launch>| {
        let functions: Vec<_> =
            launches.iter().map(|launch| device.function(driver, launch.kernel)).collect::<Result<_>>()?;
        for (function, launch) in functions.into_iter().zip(&launches) {
            // SAFETY: the plan stays inside the buffers, which the caller vouches for.
            if !unsafe { driver.launch(function, launch, stream) }? {
                return Ok(false);
            }
        }
        Ok(true)
    };
    let tuned_plan = || plan::plan(problem, &device.gpu, FORCED_STRATEGY.as_deref(), workspace);
    // Whatever precedes a refused launch in a plan may run twice, so the portable plan can start afresh.
    if portable || *ALWAYS_PORTABLE || !enqueue(tuned_plan()?)? {
        enqueue(portable_plan(problem, workspace)?)?;
    }
    Ok(())
}

/// # Safety
/// The stream is live.
pub unsafe fn preload(stream: CUstream) -> Result<()> {
    let driver = Driver::get()?;
    // SAFETY: the caller vouches for the stream.
    let _context = unsafe { driver.enter(stream, None) }?;
    let device = Device::current(driver)?;
    let load = |kernel| driver.make_resident(device.function(driver, kernel)?);
    driver.despite_capture(|| kernels::all().try_for_each(load))
}

/// Refuses a buffer that the CPU cannot read. It can tell only once a CUDA call has opened the driver.
pub fn refuse_device_memory(name: &str, address: usize) -> Result<()> {
    let Some(driver) = Driver::opened() else { return Ok(()) };
    require!(
        !matches!(driver.memory(address), Ok(Memory::Device { .. })),
        "{name} ({address:#x}) is CUDA device memory, but is declared as FERROSTAT_MEMORY_HOST"
    );
    Ok(())
}

/// Has the operating system read a byte, so that a bad address is an answer and not a signal.
fn cpu_can_read(address: usize) -> bool {
    let mut byte = 0u8;
    let to = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
    let from = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len: 1 };
    // SAFETY: only the local byte is written.
    unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == 1 }
}

fn not_cuda_memory(name: &str, address: usize) -> Error {
    error!(
        Invalid,
        "{name} ({address:#x}) is not CUDA memory; copy it to the GPU, or use FERROSTAT_MEMORY_HOST"
    )
}
