//! Ranks in rows too long for shared memory.

use super::{ALIGNMENT, Arena, Gpu, Launch, knob, rows};
use crate::cuda::params::common::Input;
use crate::cuda::params::select::*;
use crate::cuda::{FORCE_FALLBACK, kernels};
use crate::problem::{DType, Rows};
use bytemuck::Zeroable;

/// One row in 2,000 misses its bracket. With 8,192 samples, a median's bracket holds 4% of the row.
const SIGMAS: f64 = 3.5;
/// The kernel's static shared memory, rounded up.
const STATIC_BYTES: u32 = 14 << 10;

/// A share of the workspace. Any plan divides what there is, and gives the candidates' lists the rest.
pub struct Bracket {
    dtype: DType,
    start: u64,
    bytes: u64,
}

impl Bracket {
    pub fn new(rows: &Rows, arena: &mut Arena) -> Self {
        // Just under an eighth of the input, and room for the blocks' own state.
        let input_bytes = rows.count() * rows.n() * rows.dtype.size();
        let bytes = input_bytes / 128 * 15 + (input_bytes + (256 << 10)).min(5 << 19);
        Self { dtype: rows.dtype, start: arena.take(bytes), bytes }
    }

    pub fn launches(&self, gpu: &Gpu, input: Input, targets: Targets) -> Vec<Launch> {
        let (size, sms) = (self.dtype.size(), u64::from(gpu.sms));
        let several = targets.count > 1;
        let (module, log_bins, all_bins) = if several {
            (&kernels::SELECT_BRACKETS, LOG_BINS_FOR_EACH, MOST_BRACKETS << LOG_BINS_FOR_EACH)
        } else {
            (&kernels::SELECT_BRACKET, LOG_BINS_FOR_ONE, 1 << LOG_BINS_FOR_ONE)
        };
        // An SM has registers for 512 threads. With rows to spare, two blocks overlap each other's slow steps.
        let roomy = gpu.shared_bytes >= 512 * STAGE_BYTES + STATIC_BYTES;
        let small = input.rows * input.n * size <= sms * 256 * u64::from(STAGE_BYTES);
        let threads = knob("BR_THREADS", if roomy && input.rows <= sms && !small { 512 } else { 256 });
        let most_blocks = if gpu.cooperative && input.rows <= sms { sms } else { 2 * sms };
        let per_sm = if threads >= 512 { 1 } else { 2 };
        let stages =
            (gpu.shared_bytes / per_sm).saturating_sub(STATIC_BYTES) / (threads as u32 * STAGE_BYTES);
        let stages = stages.clamp(1, knob("STAGES", 2) as u32);
        let tile_bytes = u64::from(if size == 1 { STAGE_BYTES / 2 } else { STAGE_BYTES });
        let board_bytes = u64::from(BOARD_BYTES + 3 * 8 * all_bins);
        let mut parts =
            (most_blocks / input.rows).min((input.n * size).div_ceil(threads * tile_bytes)).max(1);
        if input.rows * (board_bytes + (input.n / 8).min(16_384) * size + parts * u64::from(PROGRESS_BYTES))
            > self.bytes / 4 * 3
        {
            parts = 1;
        }
        // A block counts its values in 32 bits.
        parts = parts.max(input.n.div_ceil(1 << 31));
        let teams = input.rows.min(if parts > 1 { u64::MAX } else { most_blocks });
        let blocks = teams * parts;
        let stepwise = parts > 1 && !(gpu.cooperative && blocks <= sms);

        let holds_row = !several
            && !stepwise
            && stages == 2
            && input.n * size <= parts * threads * tile_bytes
            && knob("HOLD", 1) == 1;

        // The staging memory first holds the sample, and last the gathered keys, each beside scratch.
        let shared_bytes = u64::from(stages.max(knob("SMEM_STAGES", 1) as u32) * STAGE_BYTES) * threads;
        let key_bytes = shared_bytes / if holds_row { 2 } else { 1 } - threads * u64::from(STAGE_BYTES) / 2;
        let room = 1 << (key_bytes / size).min(16_384).ilog2();
        // A larger sample takes longer, and leaves fewer candidates.
        let samples = match input.n / parts {
            ..16_384 => 2048,
            16_384..131_072 => 4096,
            131_072..524_288 => 8192,
            _ => 16_384,
        };
        let samples = knob("SAMPLES", samples).min(room);
        let shares_sample = parts > 1 && !holds_row && knob("SHARE", u64::from(samples > 2048)) == 1;
        let gather_capacity = (input.n / 512).clamp(64, knob("GATHER", room)) / 16 * 16;
        let gather_pitch =
            (u64::from(targets.count) * gather_capacity).max(if shares_sample { samples } else { 0 });
        let mut arena = Arena { next: self.start };
        let mut p = BracketParams {
            input,
            targets,
            boards: if parts > 1 { arena.take(teams * board_bytes) } else { 0 },
            progress: if stepwise { arena.take(blocks * u64::from(PROGRESS_BYTES)) } else { 0 },
            gathered: arena.take(teams * gather_pitch * size),
            gather_pitch: gather_pitch as u32,
            gather_capacity: gather_capacity as u32,
            parts: parts as u32,
            holds_row: holds_row.into(),
            stages,
            shares_sample: shares_sample.into(),
            scratch_packet: (key_bytes / 16) as u32,
            log_samples: samples.ilog2(),
            // A third of L2, which DRAM fills in about the time that the pivots take.
            prefetch_tiles: u32::from(!holds_row)
                * knob("PREFETCH", gpu.l2_bytes / 3 / (blocks * threads * tile_bytes)).min(32) as u32,
            sigmas: if *FORCE_FALLBACK { -1.0 } else { SIGMAS },
            ..Zeroable::zeroed()
        };
        let (warps, position_bytes) = (blocks * threads / 32, if targets.indices == 0 { 0 } else { 4 });
        let left = (self.start + self.bytes).checked_sub(arena.next + 2 * ALIGNMENT).expect("the state fits");
        let list_capacity = (left / warps / (size + position_bytes)).min(1 << 31) / 16 * 16;
        p.list_capacity = list_capacity as u32;
        p.lists = arena.take(warps * list_capacity * size);
        p.positions = arena.take(warps * list_capacity * position_bytes);

        let kernel = module.variant(&[rows::width(self.dtype)]);
        // At worst: clearing, the first sweep, histograms of every bit, the index, and the last decision.
        let launches = if stepwise { 4 + (8 * size as u32).div_ceil(log_bins) } else { 1 };
        let launch = |launch| {
            Launch::new(kernel, blocks, threads as u32, &BracketParams { launch, ..p })
                .shared(shared_bytes as u32)
                .cooperative(parts > 1 && !stepwise)
        };
        (0..launches).map(launch).collect()
    }
}
