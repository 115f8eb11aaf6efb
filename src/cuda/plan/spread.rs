//! Rows that a team of blocks holds in its registers.

use super::run::Run;
use super::{Arena, Gpu, Launch, rows, team};
use crate::cuda::kernels::Module;
use crate::cuda::params::common::*;
use crate::problem::Rows;
use bytemuck::Pod;

/// A block has a thread to wait for each other block, and a roll call can add up all their keys.
const MOST_BLOCKS: u64 = 255;
const MOST_TEAMS: u64 = 48;

pub struct Spread {
    run: Run,
    teams: u64,
    blocks: u64,
    threads: u64,
    stretch: u64,
    shared_bytes: u64,
}

/// The fewest values for a block. With fewer, one more block saves less than it adds to the exchange.
fn shortest_stretch(rows: &Rows) -> u64 {
    512 * Run::short(rows.dtype).keys
}

/// A team's slots, and a histogram for each round that its keys can take. The first round may be void.
fn pitch(rows: &Rows, blocks: u64) -> u64 {
    let rounds = 1 + (8 * rows.dtype.size()).div_ceil(SPREAD_BINS.ilog2().into());
    blocks.next_multiple_of(2) * u64::from(SPREAD_SLOT_BYTES) + rounds * u64::from(SPREAD_ROUND_BYTES)
}

impl Spread {
    /// A block lists up to `listed` of its positions.
    pub fn new(rows: &Rows, teams: u64, listed: u64, gpu: &Gpu) -> Option<Self> {
        let (n, room) = (rows.n(), MOST_BLOCKS.min(gpu.sms.into()) / teams);
        if !gpu.knows_sms || teams > MOST_TEAMS || room < 2 {
            return None;
        }
        let stretch = n.div_ceil(room).max(shortest_stretch(rows)).next_multiple_of(128);
        // Short runs shorten the wait, unless they take very many threads. The first threads each add up some bins.
        let run =
            if stretch == shortest_stretch(rows) { Run::short(rows.dtype) } else { Run::long(rows.dtype) };
        let threads = run.threads(stretch).max((SPREAD_BINS / LONG_RUN_BINS).into());
        let scratch = u64::from(4 * SPREAD_BINS + SCRATCH_HEADER_BYTES + 32 * SCRATCH_WARP_BYTES);
        let shared_bytes = threads * run.packets * 16 + scratch + 2 * listed.min(stretch);
        // The kernel's own variables take two lines.
        let fits = threads <= 1024 && shared_bytes + 256 <= gpu.shared_bytes.into();
        fits.then_some(Self { run, teams, blocks: n.div_ceil(stretch), threads, stretch, shared_bytes })
    }

    pub fn has_short_runs(&self, rows: &Rows) -> bool {
        self.stretch == shortest_stretch(rows)
    }

    pub fn sharing(&self, rows: &Rows, arena: &mut Arena) -> Sharing {
        let pitch = pitch(rows, self.blocks);
        Sharing {
            memory: arena.take(self.teams * pitch),
            blocks: self.blocks.into(),
            pitch: pitch as u32,
            stretch: self.stretch as u32,
        }
    }

    pub fn launches(
        &self,
        module: &'static Module,
        rows: &Rows,
        sharing: Sharing,
        p: &impl Pod,
    ) -> [Launch; 2] {
        let kernel = module.variant(&[self.run.name, rows::width(rows.dtype)]);
        let launch = Launch::new(kernel, self.teams * self.blocks, self.threads as u32, p);
        let bytes = self.teams * u64::from(sharing.pitch);
        [team::clear(sharing.memory, bytes, 1, bytes), launch.shared(self.shared_bytes as u32)]
    }
}
