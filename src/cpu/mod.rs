//! The operations on host memory.

mod batchnorm;
mod number;
mod plain;
mod target;

use crate::error::Result;
use crate::problem::Problem;

/// Runs a problem that is not empty on at most `threads` threads, or on every core for 0.
///
/// # Safety
/// The problem's addresses are host buffers of the sizes that it describes.
pub unsafe fn run(problem: &Problem, threads: usize) -> Result<()> {
    // SAFETY: passed on from the caller; each row or channel writes only its own results.
    unsafe {
        match problem {
            Problem::TopK(p) => spread(threads, p.rows.count(), p.rows.n(), &|row| plain::topk(p, row)),
            Problem::Select(p) => spread(threads, p.rows.count(), p.rows.n(), &|row| plain::select(p, row)),
            Problem::BatchNorm(p) => {
                let momentum = batchnorm::begin(p);
                spread(threads, p.channels, p.positions(), &|c| batchnorm::channel(p, c, momentum));
            }
        }
    }
    Ok(())
}

/// Runs `count` tasks of `size` elements each.
fn spread(threads: usize, count: u64, size: u64, task: &(dyn Fn(u64) + Sync)) {
    if count * size < 1 << 16 {
        return (0..count).for_each(task);
    }
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = if threads == 0 { cores } else { threads.min(cores) } as u64;
    let share = move |i| (count * i / threads..count * (i + 1) / threads).for_each(task);
    std::thread::scope(|scope| {
        for i in 1..threads {
            scope.spawn(move || share(i));
        }
        share(0);
    });
}
