//! The operations on host memory.
//!
//! Control flow is compiled once for each key width or element type. Only the loops in the two `kernels`
//! modules and those over batchnorm's tables are also compiled for each SIMD level.

mod batchnorm;
mod filter;
mod number;
mod pages;
mod scratch;
mod select;
mod strided;
#[cfg(test)]
mod tests;
mod threads;

use crate::error::Result;
use crate::problem::Problem;
use fearless_simd::Level;
pub use threads::with_team;

/// Runs a problem that is not empty on at most `threads` threads, or on every core for 0.
///
/// # Safety
/// The problem's addresses are host buffers of the sizes that it describes.
pub unsafe fn run(problem: &Problem, threads: usize) -> Result<()> {
    let threads = if threads == 0 { threads::cores() } else { threads.min(threads::cores()) };
    let tuning = if threads::has_team() { &ON_A_TEAM } else { &TUNING };
    // SAFETY: passed on from the caller.
    unsafe { Cpu { level: Level::new(), threads, tuning }.run(problem) }
}

/// What some part of a call may use.
#[derive(Clone, Copy, Debug)]
struct Cpu {
    level: Level,
    threads: usize,
    tuning: &'static Tuning,
}

/// Where one method gives way to another. Tests shrink these, to reach every method with small inputs.
#[derive(Debug)]
struct Tuning {
    /// The fewest elements that are worth a thread.
    grain: usize,
    /// The fewest elements in a tile of batchnorm. It sets the order of the sums, so it must not follow the threads.
    tile: usize,
    /// The longest row that is worked on in one lane of a vector.
    lane_row: usize,
    /// The longest row that is selected from as a whole, without a bracket.
    cached_row: usize,
    /// How far a bracket reaches to each side, in standard deviations of a rank in the sample.
    margin: f64,
    /// The shortest run of one channel that batchnorm walks by itself.
    long_run: usize,
    /// The most channels, counted once for each sample, in a part of a batchnorm with few values in each.
    part: usize,
    /// The bytes of the input in a part of a larger batchnorm whose channels lie in runs.
    cached_part: usize,
    /// The most values in a window that a filter takes a network for, for keys of 1, 2, 4 and 8 bytes.
    network_window: [u64; 4],
    /// The fewest outputs, for each of those values, that repay making the network.
    network_outputs: u64,
    /// The fewest values in a rectangle of bytes that is filtered by histograms.
    histogram_window: u64,
    /// The fewest values in a tile that a window slides through.
    sliding_tile: usize,
    /// For its index, an output reads a window of up to so many values again.
    reread_window: u64,
}

const TUNING: Tuning = Tuning {
    // About 20 us of reading, which is what it takes to wake a thread.
    grain: 1 << 16,
    tile: 1 << 14,
    // A sorting network's n log^2 n steps catch up with quickselect near here, and an index still fits 8 bits.
    lane_row: 127,
    // Two copies of such a row stay in the L2 cache, and a sample of it would leave a wide bracket.
    cached_row: 1 << 14,
    // About one bracket in 15,000 misses, and a miss costs about ten passes.
    margin: 4.0,
    // Below this, starting and ending a run costs more than a table of coefficients does.
    long_run: 512,
    // Their numbers take about 100 KB, which stays in the L2 cache.
    part: 1024,
    // The input and the gradients then stay in the L2 cache between the two passes.
    cached_part: 1 << 18,
    network_window: [500, 300, 170, 50],
    network_outputs: 300,
    histogram_window: 200,
    // A radix sort's 256 counters are then a small share of its work.
    sliding_tile: 1024,
    reread_window: 150,
};

/// A team's threads are mostly awake, and start within a microsecond or two.
const ON_A_TEAM: Tuning = Tuning { grain: 1 << 14, ..TUNING };

impl Cpu {
    /// # Safety
    /// As for [`run`].
    unsafe fn run(self, problem: &Problem) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe {
            match problem {
                Problem::TopK(problem) => select::topk(self, problem),
                Problem::Select(problem) => select::median(self, problem),
                Problem::Segments(problem) => select::segments(self, problem),
                Problem::Filter(problem) => filter::run(self, problem),
                Problem::BatchNorm(problem) => batchnorm::run(self, problem),
            }
        }
    }
}
