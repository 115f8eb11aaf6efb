//! How the strided kernels share a problem: channels in tiles, and each channel's elements in strands.

use super::parameters::{has_extras, is_backward, position_dims};
use crate::cuda::params::batchnorm::*;
use crate::cuda::params::common::MOST_CLUSTER_BLOCKS;
use crate::cuda::plan::{Gpu, MAX_BLOCKS};
use crate::problem::{Activation, BatchNorm, DType};

/// A thread sums in float32, so it gets no more packets than keep that accurate.
pub const MOST_PACKETS: u64 = 1024;
/// Larger blocks leave an SM idle for longer while they merge their sums.
const USUAL_THREADS: u64 = 256;
/// Bytes side by side that a tile should have, and the fewest that waste no part of a sector.
const LINE: u64 = 128;
const SECTOR: u64 = 32;

/// Whether the call needs more than the plain kernels do.
pub fn is_fused(problem: &BatchNorm) -> bool {
    let is_eval_backward = is_backward(problem) && !problem.training;
    has_extras(problem)
        || problem.activation != Activation::None
        || problem.mask.is_present()
        || is_eval_backward
}

/// How a channel's elements form strands: see [`Strands`].
#[derive(Clone, Copy)]
pub struct Walk {
    pub dim: usize,
    pub gap: u64,
    pub strands: u64,
    /// The strands that start before the next channel does.
    pub run: u64,
    /// The strands that a thread takes, and the packets of each.
    pub rounds: u64,
    pub steps: u64,
}

/// A block takes a tile of `width` channels, with so many `members` for each. So many blocks are its `parts`.
#[derive(Clone, Copy)]
pub struct Cut {
    pub width: u64,
    pub members: u64,
    pub parts: u64,
    pub walk: Walk,
}

impl Cut {
    pub fn threads(&self) -> u64 {
        self.width * self.members
    }

    /// That each thread takes.
    pub fn packets(&self) -> u64 {
        self.walk.rounds * self.walk.steps
    }
}

/// Cuts a problem for a card.
pub struct Cutter<'a> {
    problem: &'a BatchNorm,
    gpu: &'a Gpu,
    lanes: u64,
    /// As many as have room for their registers.
    block_threads: u64,
    pub card_threads: u64,
}

impl<'a> Cutter<'a> {
    pub fn new(problem: &'a BatchNorm, gpu: &'a Gpu) -> Self {
        let fused = is_fused(problem);
        let halvings = u32::from(is_backward(problem) || fused) + u32::from(problem.dtype == DType::F64);
        let block_threads = u64::from(STRIDED_THREADS >> u32::from(fused));
        let card_threads = u64::from(gpu.sms) * block_threads * (2 + u64::from(fused));
        Self { problem, gpu, lanes: (STRIDED_LANES >> halvings).into(), block_threads, card_threads }
    }

    pub fn tiles(&self, width: u64) -> u64 {
        self.problem.statistics().div_ceil(width)
    }

    /// What a thread loads at a time, without a fusion's further tensors.
    pub fn packet_bytes(&self) -> u64 {
        self.lanes * self.problem.dtype.size() * (1 + u64::from(is_backward(self.problem)))
    }

    /// How often the blocks of a cut fill the card.
    pub fn waves(&self, cut: &Cut) -> u64 {
        (self.tiles(cut.width) * cut.parts * cut.threads()).div_ceil(self.card_threads)
    }

    /// The quickest walk for a channel with so many threads, or with a thread for each packet.
    fn walk(&self, team: Option<u64>) -> Walk {
        // In units of a packet: finding a strand, and a break in a warp's run of elements after each one.
        const ENTRY: f32 = 0.7;
        const BREAK: f32 = 5.0;
        let Self { problem, lanes, .. } = *self;
        let (inner_dims, inner, positions) =
            (problem.ndim - 1 - problem.channel_dim, problem.inner(), problem.positions());
        let mut best = Walk { dim: 0, gap: 1, strands: 1, run: 1, rounds: 1, steps: 1 };
        let (mut least, mut faster) = (f32::INFINITY, 1);
        for (dim, extent) in position_dims(problem).map(|axis| problem.extents[axis]).enumerate() {
            let (others, widest) = (positions / extent, extent.div_ceil(lanes));
            // A few rounds may leave fewer threads idle than one.
            for rounds in 1..=4 {
                let wanted = team.map_or(widest, |team| {
                    (team * rounds / others).max(extent.div_ceil(lanes * MOST_PACKETS))
                });
                // Whole warps keep the tensor's alignment.
                let gap = if (256..widest).contains(&wanted) { wanted / 32 * 32 } else { wanted.min(widest) };
                let (strands, steps) = (others * gap, extent.div_ceil(gap * lanes));
                let rounds = strands.div_ceil(team.unwrap_or(1));
                let is_inner = dim < inner_dims;
                let each_step = if is_inner { 1.0 + BREAK / (faster * gap) as f32 } else { 1.0 };
                let cost = rounds as f32 * (ENTRY + steps as f32 * each_step);
                if cost < least {
                    let run = if is_inner { inner / extent * gap } else { inner };
                    (best, least) = (Walk { dim, gap, strands, run, rounds, steps }, cost);
                }
                if steps == 1 {
                    break;
                }
            }
            faster *= extent;
        }
        best
    }

    /// With fewer threads for a channel, a warp would touch a sector for each element.
    fn least_team(&self) -> u64 {
        self.problem.inner().min(32).next_power_of_two()
    }

    /// A channel's threads, if each takes so many packets, or fewer while the card has threads to spare.
    pub fn team(&self, most_packets: u64) -> u64 {
        let packets = self.walk(None).strands;
        let waves = (packets * self.problem.statistics()).div_ceil(self.card_threads);
        packets.div_ceil(waves.min(most_packets)).max(self.least_team().min(packets))
    }

    /// The channels that make about so many bytes side by side.
    fn width_of(&self, bytes: u64) -> u64 {
        let channels = bytes.div_ceil(self.problem.inner() * self.problem.dtype.size());
        channels.min(self.problem.statistics()).next_power_of_two()
    }

    /// The same, unless that leaves many threads without a channel.
    fn width_for(&self, bytes: u64) -> u64 {
        let channels = self.problem.statistics();
        let mut width = self.width_of(bytes);
        while width > self.width_of(SECTOR) && 4 * channels.next_multiple_of(width) > 5 * channels {
            width /= 2;
        }
        width
    }

    /// Fills a block with more channels, as long as each SM gets some blocks.
    fn widened(&self, mut width: u64, members: u64) -> u64 {
        let has_spare_tiles = |width| self.tiles(width) >= 2 * u64::from(self.gpu.sms);
        while width * members < 32 || (width * members < USUAL_THREADS && has_spare_tiles(width)) {
            width *= 2;
        }
        width
    }

    /// For one launch, in which a thread reads about so many bytes at most.
    pub fn whole_channels(&self, thread_bytes: u64) -> Cut {
        let has_clusters = self.gpu.clusters && self.problem.max_sms == 0;
        let most_parts = if has_clusters { MOST_CLUSTER_BLOCKS.into() } else { 1 };
        let (sms, packets) = (u64::from(self.gpu.sms), self.walk(None).strands);
        // The largest team with which all blocks run at once, unless that leaves a thread too much to read.
        let at_once = 1 << (self.card_threads / self.problem.statistics()).max(1).ilog2();
        let needed = (packets * self.packet_bytes()).div_ceil(thread_bytes).next_power_of_two();
        let team = packets.next_power_of_two().min(needed.max(at_once).max(self.least_team()));

        // What the card holds at once shares its lines in L2, so narrow tiles can spread it over the SMs.
        let narrowest = match team {
            _ if 4 * team <= at_once => SECTOR / 4,
            _ if team <= at_once => SECTOR,
            _ => LINE,
        };
        let (mut width, narrowest) = (self.width_for(LINE), self.width_for(narrowest));
        while width > narrowest && (width * team > USUAL_THREADS || self.tiles(width) < sms) {
            width /= 2;
        }

        // A large block spares a cluster's exchange, which shows if all blocks wait for it together.
        let spares_exchange = team <= at_once && 2 * self.tiles(width) >= 3 * sms;
        let is_large = spares_exchange || width * team > USUAL_THREADS * most_parts;
        let threads = if is_large { self.block_threads } else { USUAL_THREADS };
        let members = team.min(threads / width);
        let parts = (team / members).min(most_parts);
        Cut { width: self.widened(width, members), members, parts, walk: self.walk(Some(members * parts)) }
    }

    /// For a pass in which a channel has about so many threads, in at most so many blocks.
    pub fn parts(&self, team: u64, most_parts: u64) -> Cut {
        // Idle threads cost less than tiles that cut through the lines of short rows.
        let width = self.width_of(2 * LINE);
        let members = team.next_power_of_two().min((USUAL_THREADS / width).max(1));
        let width = self.widened(width, members);
        let parts = (team / members).min(most_parts).min(MAX_BLOCKS / self.tiles(width)).max(1);
        let walk = self.walk(Some(members * parts));
        Cut { width, members, parts: walk.strands.div_ceil(members * walk.rounds), walk }
    }
}
