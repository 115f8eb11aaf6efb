//! A lane for each of very many short rows.

use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::topk::*;
use crate::cuda::plan::{Context, Launch, rows};
use crate::problem::TopK;

const WARPS: u64 = TOURNAMENT_THREADS as u64 / 32;
/// Four blocks then fit an SM of the largest kind.
const BLOCK_BYTES: u64 = 48 << 10;

pub struct Tournament {
    levels: u32,
    starts: [u32; 12],
    pitch: u64,
    log_rows: u32,
}

impl Tournament {
    /// For rows of more than a packet, a few of which fit a block.
    pub fn new(problem: &TopK) -> Option<Self> {
        let (n, k, size) = (problem.rows.n(), problem.k, problem.rows.dtype.size());
        if n * size <= 16 || n > LONGEST_TOURNAMENT.into() {
            return None;
        }
        let packets = |keys: u64| (keys * size).div_ceil(16);
        let tree = std::iter::successors(Some(packets(n)), |&below| (below > 1).then(|| packets(below)));
        let levels = tree.clone().count() as u64;
        let (mut starts, mut end) = ([0; 12], 0);
        for (start, length) in starts.iter_mut().zip(tree.chain([packets(k), k.div_ceil(8)])) {
            *start = end as u32;
            end += length;
        }
        // An odd pitch keeps the rows in different banks.
        let pitch = end | 1;
        let log_rows = (BLOCK_BYTES / (WARPS * pitch * 16)).min(32).checked_ilog2()?;
        Some(Self { levels: levels as u32, starts, pitch, log_rows })
    }

    /// Whether it takes fewer cycles than a block for each row.
    pub fn beats_blocks(&self, problem: &TopK, cx: &Context) -> bool {
        let (n, k, size, cycles) =
            (problem.rows.n(), problem.k, problem.rows.dtype.size(), &cx.tuning.topk.cycles);
        let (rows_per_sm, steps) =
            (problem.rows.count().div_ceil(cx.gpu.sms.into()), k * u64::from(self.levels));
        let stepping = (steps * (cycles.step + cycles.step_for_bytes / size)) >> self.log_rows;
        let own = rows_per_sm * (stepping + k + (n * size).div_ceil(16)) + steps * cycles.step_wait;

        let choosing = if n <= cycles.block_short_row { cycles.block_short } else { cycles.block_long };
        let loading = if rows::are_interleaved(&problem.rows) { cycles.block_interleaved } else { 0 };
        let sorting = if problem.sorted {
            (k * k / cycles.sort_pairs_per_cycle).min(cycles.sort_per_result * k)
        } else {
            0
        };
        own < rows_per_sm * (choosing + loading + sorting) + cycles.block_wait
    }

    pub fn launch(&self, problem: &TopK, input: Input, results: Results) -> Launch {
        let row_bytes = input.n * problem.rows.dtype.size();
        let offsets =
            input.kept.strides.iter().fold(input.address | row_bytes, |all, &stride| all | stride as u64);
        let in_packets = input.contiguous != 0 && offsets.is_multiple_of(16);
        let p = TournamentParams {
            input,
            results,
            pieces: if in_packets { row_bytes / 16 } else { input.n } as u32,
            in_packets: in_packets.into(),
            interleaved: rows::are_interleaved(&problem.rows).into(),
            log_rows: self.log_rows,
            pitch: self.pitch as u32,
            levels: self.levels,
            starts: self.starts,
        };
        let (kernel, rows) =
            (kernels::TOPK_TOURNAMENT.variant(&[rows::width(problem.rows.dtype)]), WARPS << self.log_rows);
        Launch::new(kernel, input.rows.div_ceil(rows), TOURNAMENT_THREADS, &p)
            .shared((rows * self.pitch * 16) as u32)
    }
}
