//! Every SIMD level, thread count and method, against simple references.

mod batchnorm;
mod filter;
mod float64;
mod runtime;
mod segments;
mod selection;
mod sorting;

use super::{Cpu, TUNING, Tuning, number};
use crate::problem::{DType, MAX_DIMS};
use fearless_simd::Level;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, RngSeed, TestRng};

/// Small inputs get threads, brackets, folded runs and parts.
const EAGER: Tuning = Tuning {
    grain: 16,
    tile: 16,
    lane_row: 12,
    cached_row: 40,
    margin: 1.5,
    long_run: 9,
    part: 72,
    cached_part: 200,
    network_outputs: 0,
    histogram_window: 30,
    sliding_tile: 1,
    reread_window: 4,
    ..TUNING
};
/// Nearly every bracket misses.
const MISSING: Tuning = Tuning { lane_row: 0, cached_row: 0, margin: 0.0, long_run: 1, part: 5, ..EAGER };
const TUNINGS: [&Tuning; 3] = [&TUNING, &EAGER, &MISSING];

fn config(cases: u32) -> Config {
    Config {
        cases,
        rng_seed: RngSeed::Fixed(1),
        max_shrink_iters: 32,
        failure_persistence: None,
        ..Config::default()
    }
}

fn rng(seed: u64) -> TestRng {
    TestRng::from_seed(RngAlgorithm::XorShift, [seed, !seed].map(u64::to_le_bytes).as_flattened())
}

/// Every level that this machine has.
fn levels() -> Vec<Level> {
    let best = Level::new();
    #[cfg(target_arch = "x86_64")]
    let lower = [
        best.as_sse2().map(Level::Sse2),
        best.as_sse4_2().map(Level::Sse4_2),
        best.as_avx512().and(best.as_avx2()).map(Level::Avx2),
    ];
    #[cfg(not(target_arch = "x86_64"))]
    let lower = [None];
    lower.into_iter().flatten().chain([best]).collect()
}

/// Each level, and between them several thread counts.
fn cpus(tuning: &'static Tuning) -> impl Iterator<Item = Cpu> {
    let threads = [3, 1, 2].into_iter().cycle();
    levels().into_iter().cycle().zip(threads).take(levels().len().max(3)).map(move |(level, threads)| Cpu {
        level,
        threads,
        tuning,
    })
}

/// Elements, followed by a word that must stay as it is. They all start as poison.
#[derive(Clone, Debug, PartialEq)]
struct Buffer {
    dtype: DType,
    len: usize,
    words: Vec<u64>,
}

const POISON: u64 = 0x7d7d_7d7d_7d7d_7d7d;

impl Buffer {
    fn new(dtype: DType, len: usize) -> Self {
        Self { dtype, len, words: vec![POISON; (len * dtype.size() as usize).div_ceil(8) + 1] }
    }

    fn filled(dtype: DType, len: usize, mut bits: impl FnMut(usize) -> u64) -> Self {
        let mut buffer = Self::new(dtype, len);
        let address = buffer.address();
        // SAFETY: one of its elements.
        (0..len).for_each(|i| unsafe { number::store_bits(dtype, address, i as i64, bits(i)) });
        buffer
    }

    fn address(&mut self) -> usize {
        self.words.as_mut_ptr().expose_provenance()
    }

    fn bits(&self) -> Vec<u64> {
        assert_eq!(self.words.last(), Some(&POISON), "a write went past the end");
        let address = self.words.as_ptr().expose_provenance();
        // SAFETY: one of its elements.
        (0..self.len).map(|i| unsafe { number::load_bits(self.dtype, address, i as i64) }).collect()
    }
}

/// Where a tensor's elements are in a buffer.
#[derive(Clone, Copy, Debug)]
struct Layout {
    strides: [i64; MAX_DIMS],
    first: usize,
    len: usize,
}

impl Layout {
    /// Often dense. Otherwise it is permuted, padded, stepped, reversed or, if `shared`, broadcast.
    fn random(rng: &mut TestRng, extents: &[i64], shared: bool) -> Self {
        let (permuted, odd) = (rng.random_bool(0.4), rng.random_bool(0.4));
        let mut axes: Vec<usize> = (0..extents.len()).rev().collect();
        axes.sort_by_cached_key(|_| if permuted { rng.next_u32() } else { 0 });
        let mut layout = Self { strides: [0; MAX_DIMS], first: 0, len: 1 };
        for axis in axes {
            let (dense, steps) = (layout.len as i64, (extents[axis] - 1).max(0));
            let stride = match if odd { rng.random_range(0..7) } else { 0 } {
                1 => -dense,
                2 => 2 * dense,
                3 => dense + 3,
                4 if shared => 0,
                _ => dense,
            };
            layout.strides[axis] = stride;
            layout.first += (stride.min(0).abs() * steps) as usize;
            layout.len += (stride.abs() * steps) as usize;
        }
        layout
    }

    fn address(&self, buffer: &mut Buffer) -> usize {
        buffer.address() + self.first * buffer.dtype.size() as usize
    }
}

/// Up to four extents, with at most about `most` elements.
fn extents(most: i64) -> impl Strategy<Value = Vec<i64>> {
    let extent = prop_oneof![3 => 1..6i64, 3 => 6..80i64, 1 => 120..135i64, 1 => 135..most];
    prop::collection::vec(extent, 1..=4)
        .prop_map(move |mut extents| {
            let mut room = most;
            for extent in &mut extents {
                *extent = (*extent).min(room.max(2));
                room /= *extent;
            }
            extents
        })
        .prop_shuffle()
}
