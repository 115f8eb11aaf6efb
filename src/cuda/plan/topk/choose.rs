//! A block for each row, which it holds whole, or reaches through levels of its chunks' best keys.

use crate::cuda::kernels;
use crate::cuda::params::common::*;
use crate::cuda::params::topk::*;
use crate::cuda::plan::run::Run;
use crate::cuda::plan::{Arena, Gpu, Launch, rows};
use crate::problem::TopK;
use bytemuck::Zeroable;

/// Past this many keys, another level costs less than the time that one block would spend on them.
const LONGEST_TOP: u64 = 16_384;
/// A shorter row's levels, each in whole packets, could outgrow the workspace.
const SHORTEST_CHUNKED: u64 = 1024;
/// Many rows of up to this size keep their chunks' keys in shared memory.
const SHORT_ROW_BYTES: u64 = 1 << 18;
/// So many threads keep any GPU evenly busy.
const FEWEST_PACKETS: u64 = 1 << 18;
/// The kernels have registers for so many threads on an SM.
const SM_THREADS: u64 = 1024;

pub struct Choose {
    run: Run,
    grouping: Grouping,
    rows_per_block: u64,
    /// The number of levels, and the length of each one's chunks as a logarithm.
    depth: u32,
    log_chunks: [u32; MOST_LEVELS],
}

/// The values that a block reads at a time for their chunks' best keys, as a logarithm.
fn log_span(size: u64) -> u32 {
    (u64::from(TILE_PACKETS * 16 * STREAM_THREADS / 32) / size).ilog2()
}

/// Sorting can drop the values that a bound lets pass beyond k. The bound from the chunks' keys usually adds a few.
/// That from the threads' best keys adds up to as many again, so it pays only while counting sorts them.
fn most_chosen(problem: &TopK, depth: u32, threads: u64) -> u64 {
    let (k, countable) = (problem.k, (64 * threads).isqrt());
    match depth {
        _ if !problem.sorted => k,
        0 if 2 * k <= countable => countable,
        0 => k,
        _ => k + 4 + (k / 4).min(60),
    }
}

/// A chunk's best length, as a logarithm, if it fits.
fn ideal_log_chunk(problem: &TopK, depth: u32) -> u32 {
    let (rows, size) = (&problem.rows, problem.rows.dtype.size());
    // The top level and each level's k chunks are then as long as each other. A tie goes to shorter ones.
    let balanced = (rows.n() as f64 / problem.k as f64).log2() / f64::from(depth + 1);
    let nearest = (balanced - 0.01).round() as u32;
    if rows::are_interleaved(rows) {
        // Each value of a chunk costs a whole sector to read again.
        return nearest.saturating_sub(1);
    }
    // A large input's keys go out to DRAM amid the reads, which costs more than reading longer chunks again.
    // A narrow type loses that gain in choosing among more values.
    let bytes = rows.count() * rows.n() * size;
    let keys_are_costly = size >= 4 && bytes >= 1 << 28 && rows.n() * size > SHORT_ROW_BYTES;
    match depth {
        1 if keys_are_costly => (balanced + 0.4).round() as u32,
        2.. if keys_are_costly => nearest.max((512 / size).ilog2()),
        2.. if bytes >= 1 << 26 => nearest.max(5),
        _ => nearest,
    }
}

/// The keys of the level above these.
fn length(n: u64, log_chunks: &[u32]) -> u64 {
    log_chunks.iter().fold(n, |n, log_chunk| n.div_ceil(1 << log_chunk))
}

impl Choose {
    pub fn whole(problem: &TopK, gpu: &Gpu) -> Option<Self> {
        Self::holding(problem, gpu, problem.rows.n(), 0, [0; MOST_LEVELS])
    }

    pub fn chunked(problem: &TopK, gpu: &Gpu) -> Option<Self> {
        let (n, k, size) = (problem.rows.n(), problem.k, problem.rows.dtype.size());
        if n < SHORTEST_CHUNKED {
            return None;
        }
        let longest = (u64::from(LONGEST_CHUNK_PACKETS) * 16 / size).ilog2();
        (1..=MOST_LEVELS as u32).find_map(|depth| {
            // Shorter chunks' keys would outgrow the workspace. Chunks are whole packets, and numbered in 32 bits.
            let shortest = if depth == 1 && k > 2048 { 8 } else { 16 };
            let shortest = shortest.max(16 / size).max(n >> 31).next_power_of_two().ilog2();
            let ideal = ideal_log_chunk(problem, depth).max(shortest).min(longest);
            (shortest..=ideal).rev().find_map(|log_chunk| {
                let mut log_chunks = [log_chunk; MOST_LEVELS];
                // The launch for the first level can write the second too, if that has short enough chunks.
                if depth > 1
                    && log_span(size) >= log_chunk + shortest
                    && !rows::are_interleaved(&problem.rows)
                {
                    log_chunks[1] = log_chunk.min(log_span(size) - log_chunk);
                }
                let (top, gathered) = (length(n, &log_chunks[..depth as usize]), k << log_chunk);
                Self::holding(problem, gpu, top.max(gathered), depth, log_chunks)
                    .filter(|_| top <= LONGEST_TOP.max(gathered))
            })
        })
    }

    fn holding(
        problem: &TopK,
        gpu: &Gpu,
        keys: u64,
        depth: u32,
        log_chunks: [u32; MOST_LEVELS],
    ) -> Option<Self> {
        let (rows, dtype, sms) = (problem.rows.count(), problem.rows.dtype, u64::from(gpu.sms));
        // The chosen positions, room to sort them, and two lists of chunks.
        let position_lists = if depth > 0 || problem.sorted { 2 } else { 1 };
        let chunk_bytes = if depth > 0 { 8 * problem.k } else { 0 };
        // With an SM for each row, loading rows together would only leave some idle.
        let interleaved = depth == 0 && rows > sms && rows::are_interleaved(&problem.rows);
        let fit = |run: Run| {
            let (threads, key_bytes) = (run.threads(keys), (keys * dtype.size()).next_multiple_of(128));
            let list_bytes = most_chosen(problem, depth, threads) * 2 * position_lists + chunk_bytes;
            // Whole lines suit asynchronous copies. An odd number of packets puts interleaved rows in different banks.
            let bytes = (key_bytes + run.histogram_bytes(threads) + list_bytes).next_multiple_of(128)
                + if interleaved { 16 } else { 0 };
            let wanted = if interleaved {
                // Enough rows to use whole sectors. A block has barriers for 15 groups of several warps.
                (32 / dtype.size())
                    .min(if threads > 32 { 8 } else { 32 })
                    .min(rows.div_ceil(sms).next_power_of_two())
            } else {
                1
            };
            let room = (SM_THREADS / threads).min(u64::from(gpu.shared_bytes) / bytes);
            let grouping = Grouping {
                threads: threads as u32,
                bytes: bytes as u32,
                key_bytes: key_bytes as u32,
                interleaved: if interleaved { LOADED_BY_BLOCK } else { 0 },
            };
            Some(Self {
                run,
                grouping,
                rows_per_block: 1 << wanted.min(room).checked_ilog2()?,
                depth,
                log_chunks,
            })
        };
        // Long runs repay a thread's share of the barriers and scans. With too few rows to fill the GPU, more
        // threads shorten the wait instead.
        let (long, short) = (fit(Run::long(dtype))?, Run::short(dtype));
        let threads = short.threads(keys);
        let has_room = threads <= 512 && rows <= sms * SM_THREADS / threads;
        Some(if threads == 32 || (has_room && !interleaved) { fit(short).unwrap_or(long) } else { long })
    }

    pub fn levels(&self, problem: &TopK, arena: &mut Arena) -> [Level; MOST_LEVELS] {
        let mut levels = [Level::zeroed(); MOST_LEVELS];
        for depth in 1..=self.depth {
            let pitch = (self.length(problem, depth) * problem.rows.dtype.size()).next_multiple_of(16);
            let address = arena.take(problem.rows.count() * pitch);
            levels[depth as usize - 1] =
                Level { address, pitch, log_chunk: self.log_chunks[depth as usize - 1].into() };
        }
        levels
    }

    fn length(&self, problem: &TopK, depth: u32) -> u64 {
        length(problem.rows.n(), &self.log_chunks[..depth as usize])
    }

    pub fn launches(
        &self,
        problem: &TopK,
        gpu: &Gpu,
        input: Input,
        results: Results,
        levels: [Level; MOST_LEVELS],
    ) -> Vec<Launch> {
        let Self { run, grouping, rows_per_block, depth, .. } = *self;
        let (threads, row_bytes) = (u64::from(grouping.threads), input.n * problem.rows.dtype.size());
        let at_once =
            u64::from(gpu.sms) * (SM_THREADS / threads).min((gpu.shared_bytes / grouping.bytes).into());
        let mut p = ChooseParams {
            input,
            results,
            levels,
            depth,
            cached: (input.rows * row_bytes <= gpu.l2_bytes * 3 / 4).into(),
            grouping,
            // A block that starts soon then finds its row in L2.
            rows_ahead: if depth == 0 && input.contiguous != 0 && row_bytes >= 1 << 14 {
                (at_once / 2) as u32
            } else {
                0
            },
            most_chosen: most_chosen(problem, depth, threads) as u32,
        };
        // A group can work out its own chunks' keys, so that its choosing overlaps the others' reading. That pays
        // for short rows, and for very long ones with short chunks, if they keep the GPU full to the end.
        let keeps_full = input.rows >= at_once && 5 * input.rows >= 4 * input.rows.next_multiple_of(at_once);
        let chooses_much = row_bytes <= SHORT_ROW_BYTES || (row_bytes >= 1 << 22 && self.log_chunks[0] <= 6);
        let mut launches = Vec::new();
        if depth == 1 && input.contiguous != 0 && keeps_full && chooses_much {
            p.levels[0].address = 0;
        } else if depth > 0 {
            let fits_span = self.log_chunks[0] + self.log_chunks[1] <= log_span(problem.rows.dtype.size());
            let writes_next = depth > 1 && fits_span && !rows::are_interleaved(&problem.rows);
            launches.push(self.write_level(problem, &p, 1, writes_next));
            let rest = 2 + u32::from(writes_next)..=depth;
            launches.extend(rest.map(|depth| self.write_level(problem, &p, depth, false)));
        }
        let module = if depth == 0 { &kernels::TOPK_WHOLE } else { &kernels::TOPK_DESCEND };
        let variant = if grouping.interleaved != 0 { "interleaved_" } else { "" };
        let kernel = module.variant(&[variant, run.name, rows::width(problem.rows.dtype)]);
        // A GPU starts blocks more slowly than it gets through the shortest rows, so each of those takes several.
        let most_blocks = if threads * run.keys <= 256 { 4 * at_once } else { u64::MAX };
        let launch = Launch::new(
            kernel,
            input.rows.div_ceil(rows_per_block).min(most_blocks),
            (threads * rows_per_block) as u32,
            &p,
        );
        launches.push(launch.shared(grouping.bytes * rows_per_block as u32));
        launches
    }

    fn write_level(&self, problem: &TopK, choose: &ChooseParams, depth: u32, writes_next: bool) -> Launch {
        let ChooseParams { input, levels, .. } = *choose;
        // Single keys go to scattered parts of sectors, but whole packets leave fewer threads.
        let packets = input.rows * levels[0].pitch / 16;
        let writes_packets = packets >= FEWEST_PACKETS;
        let (variant, spans, blocks) = if depth == 1 && rows::are_interleaved(&problem.rows) {
            let threads = if writes_packets { packets } else { input.rows * self.length(problem, 1) };
            ("interleaved_", input.rows, threads.div_ceil(STREAM_THREADS.into()))
        } else {
            let spans = self.length(problem, depth - 1).div_ceil(1 << log_span(problem.rows.dtype.size()));
            ("contiguous_", spans, input.rows * spans)
        };
        let kernel = kernels::TOPK_CHUNKS.variant(&[variant, rows::width(problem.rows.dtype)]);
        let cached = choose.cached | u32::from(depth > 1);
        Launch::new(
            kernel,
            blocks,
            STREAM_THREADS,
            &ChunkParams {
                input,
                levels,
                depth,
                cached,
                spans: spans.into(),
                writes_next: writes_next.into(),
                writes_packets: writes_packets.into(),
            },
        )
    }
}
