//! Selection's loops, compiled for each SIMD level. Each takes whole vectors first, then the rest one by one.

use super::key::{Key, Order, Vector};
use crate::cpu::strided::{AHEAD, prefetch};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// The most keys that [`rank_few`] takes. Its cost is quadratic, and passes a partition's about here.
pub const FEW: usize = 32;
/// The lanes of the widest vector of the narrowest key.
const MOST_LANES: usize = 64;
/// How many strides ahead a transposition prefetches. Hardware does not follow strides that cross pages.
const LINES_AHEAD: isize = 16;

#[inline(always)]
const fn width<K: Key, S: Simd>() -> usize {
    Vector::<K, S>::LEN
}

#[inline(always)]
fn load<K: Key, S: Simd>(simd: S, items: &[K]) -> Vector<K, S> {
    Vector::<K, S>::from_slice(simd, &items[..width::<K, S>()])
}

#[inline(always)]
fn splat<K: Key, S: Simd>(simd: S, key: K) -> Vector<K, S> {
    Vector::<K, S>::splat(simd, key)
}

#[inline(always)]
fn count<S: Simd>(mask: impl SimdMask<S>) -> usize {
    mask.to_bitmask().count_ones() as usize
}

/// The part of a slice that fills whole vectors, and the rest.
#[inline(always)]
fn whole<K: Key, S: Simd>(items: &[K]) -> (std::slice::ChunksExact<'_, K>, &[K]) {
    let vectors = items.chunks_exact(width::<K, S>());
    let rest = vectors.remainder();
    (vectors, rest)
}

/// The keys in one vector.
pub fn lanes<K: Key>(level: Level) -> usize {
    #[inline(always)]
    fn of<K: Key, S: Simd>(_: S) -> usize {
        width::<K, S>()
    }
    dispatch!(level, simd => of::<K, _>(simd))
}

/// Writes the keys of `raw`, and counts those that are the greatest possible.
pub fn to_keys<K: Key>(level: Level, order: Order<K>, raw: &[K], keys: &mut [K]) -> usize {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, order: Order<K>, raw: &[K], keys: &mut [K]) -> usize {
        let (vectors, rest) = whole::<K, S>(raw);
        let (front, back) = keys.split_at_mut(raw.len() - rest.len());
        let mut greatest = 0;
        for (raw, keys) in vectors.zip(front.chunks_exact_mut(width::<K, S>())) {
            let vector = order.keys(simd, load(simd, raw));
            vector.store_slice(keys);
            greatest += count(vector.simd_eq(K::MAX));
        }
        for (&raw, key) in rest.iter().zip(back) {
            *key = order.key(raw);
            greatest += usize::from(*key == K::MAX);
        }
        greatest
    }
    dispatch!(level, simd => body(simd, order, raw, keys))
}

pub fn count_under<K: Key>(level: Level, keys: &[K], bound: K) -> usize {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, keys: &[K], bound: K) -> usize {
        let (vectors, rest) = whole::<K, S>(keys);
        let mut under = rest.iter().filter(|&&key| key < bound).count();
        for vector in vectors {
            under += count(load(simd, vector).simd_lt(bound));
        }
        under
    }
    dispatch!(level, simd => body(simd, keys, bound))
}

/// The first place in `raw` that has this key.
pub fn find<K: Key>(level: Level, order: Order<K>, raw: &[K], key: K) -> Option<usize> {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, order: Order<K>, raw: &[K], key: K) -> Option<usize> {
        let (vectors, rest) = whole::<K, S>(raw);
        for (i, vector) in vectors.enumerate() {
            let equal = order.keys(simd, load(simd, vector)).simd_eq(key).to_bitmask();
            if equal != 0 {
                return Some(i * width::<K, S>() + equal.trailing_zeros() as usize);
            }
        }
        rest.iter().position(|&raw| order.key(raw) == key).map(|i| raw.len() - rest.len() + i)
    }
    dispatch!(level, simd => body(simd, order, raw, key))
}

/// Writes one vector for each chunk of `depth` vectors: the least key in each lane. A lane of the last chunk
/// that has no element gets the greatest key.
pub fn lane_minima<K: Key>(level: Level, order: Order<K>, raw: &[K], depth: usize, minima: &mut [K]) {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, order: Order<K>, raw: &[K], depth: usize, minima: &mut [K]) {
        let lanes = width::<K, S>();
        for (chunk, minima) in raw.chunks(depth * lanes).zip(minima.chunks_exact_mut(lanes)) {
            let (vectors, rest) = whole::<K, S>(chunk);
            let mut least = splat(simd, K::MAX);
            for vector in vectors {
                prefetch(vector.as_ptr().wrapping_byte_add(AHEAD));
                least = least.min(order.keys(simd, load(simd, vector)));
            }
            least.store_slice(minima);
            for (&raw, least) in rest.iter().zip(minima) {
                *least = order.key(raw).min(*least);
            }
        }
    }
    dispatch!(level, simd => body(simd, order, raw, depth, minima))
}

/// A chunk, and the lanes of it that may hold a winner, as bits.
pub type Flagged = (usize, u64);

/// Lists the lanes whose minimum is under `threshold`, and those that equal it until a chunk brings their
/// number to `ties`. `flagged` has room for one more than that gives. Returns the list's length.
pub fn flag<K: Key>(level: Level, minima: &[K], threshold: K, ties: usize, flagged: &mut [Flagged]) -> usize {
    #[inline(always)]
    fn body<K: Key, S: Simd>(
        simd: S,
        minima: &[K],
        threshold: K,
        ties: usize,
        flagged: &mut [Flagged],
    ) -> usize {
        let (mut len, mut tied) = (0, 0);
        for (chunk, vector) in whole::<K, S>(minima).0.enumerate() {
            let vector = load(simd, vector);
            let equal = if tied < ties { vector.simd_eq(threshold).to_bitmask() } else { 0 };
            let lanes = vector.simd_lt(threshold).to_bitmask() | equal;
            flagged[len] = (chunk, lanes);
            len += usize::from(lanes != 0);
            tied += equal.count_ones() as usize;
        }
        len
    }
    dispatch!(level, simd => body(simd, minima, threshold, ties, flagged))
}

/// How many keys lie in each place relative to a bracket.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub below: usize,
    pub through_low: usize,
    pub between: usize,
    pub through_high: usize,
    /// Keys that are the greatest possible, wherever the bracket is.
    pub greatest: usize,
}

/// Counts the keys of `raw` against a bracket, and writes those strictly inside it to `between`, in order.
pub fn sift<K: Key>(level: Level, order: Order<K>, raw: &[K], bracket: [K; 2], between: &mut [K]) -> Counts {
    #[inline(always)]
    fn body<K: Key, S: Simd>(
        simd: S,
        order: Order<K>,
        raw: &[K],
        [low, high]: [K; 2],
        between: &mut [K],
    ) -> Counts {
        let between = &mut between[..raw.len()];
        let (vectors, rest) = whole::<K, S>(raw);
        let (mut below, mut over_low, mut over_high, mut greatest, mut len) = (0, 0, 0, 0, 0);
        for vector in vectors {
            prefetch(vector.as_ptr().wrapping_byte_add(AHEAD));
            let keys = order.keys(simd, load(simd, vector));
            let inside = keys.simd_gt(low) & keys.simd_lt(high);
            // SAFETY: `len` is at most the number of keys before this vector, and `between` holds all of `raw`.
            keys.compress(inside).store_slice(unsafe { between.get_unchecked_mut(len..len + vector.len()) });
            len += count(inside);
            below += count(keys.simd_lt(low));
            over_low += count(keys.simd_gt(low));
            over_high += count(keys.simd_gt(high));
            greatest += count(keys.simd_eq(K::MAX));
        }
        for key in rest.iter().map(|&raw| order.key(raw)) {
            between[len] = key;
            len += usize::from((key > low) & (key < high));
            below += usize::from(key < low);
            over_low += usize::from(key > low);
            over_high += usize::from(key > high);
            greatest += usize::from(key == K::MAX);
        }
        let (through_low, through_high) = (raw.len() - over_low, raw.len() - over_high);
        Counts { below, through_low, between: len, through_high, greatest }
    }
    dispatch!(level, simd => body(simd, order, raw, bracket, between))
}

/// Moves the keys under `pivot` to the front of `keys`, and those over it to the front of `spare`. Returns how
/// many there are of each.
pub fn partition<K: Key>(level: Level, keys: &mut [K], spare: &mut [K], pivot: K) -> (usize, usize) {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, keys: &mut [K], spare: &mut [K], pivot: K) -> (usize, usize) {
        let (lanes, spare) = (width::<K, S>(), &mut spare[..keys.len()]);
        let (mut under, mut over) = (0, 0);
        let rest = keys.len() / lanes * lanes;
        for i in (0..rest).step_by(lanes) {
            // SAFETY: neither count is past `i`, and both slices have a whole vector from `i`.
            unsafe {
                let vector = load(simd, keys.get_unchecked(i..i + lanes));
                let (less, more) = (vector.simd_lt(pivot), vector.simd_gt(pivot));
                vector.compress(less).store_slice(keys.get_unchecked_mut(under..under + lanes));
                vector.compress(more).store_slice(spare.get_unchecked_mut(over..over + lanes));
                (under, over) = (under + count(less), over + count(more));
            }
        }
        for i in rest..keys.len() {
            let key = keys[i];
            (keys[under], spare[over]) = (key, key);
            (under, over) = (under + usize::from(key < pivot), over + usize::from(key > pivot));
        }
        (under, over)
    }
    dispatch!(level, simd => body(simd, keys, spare, pivot))
}

/// Finds the keys of some ranks, counted from `base`, among at most [`FEW`]. The key of rank r is the greatest
/// that has at most r keys under it, which takes no branch to find.
pub fn rank_few<K: Key>(level: Level, keys: &[K], base: usize, ranks: &[usize], found: &mut [K]) {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, keys: &[K], base: usize, ranks: &[usize], found: &mut [K]) {
        let lanes = width::<K, S>();
        let (zero, one) = (splat(simd, K::wrap(0)), splat(simd, K::wrap(1)));
        let mut padded = [K::MAX; MOST_LANES];
        padded[..keys.len()].copy_from_slice(keys);
        found.fill(K::MIN);
        for vector in padded.chunks_exact(lanes).take(keys.len().div_ceil(lanes)) {
            let vector = load(simd, vector);
            let mut under = zero;
            for &key in keys {
                under += vector.simd_gt(key).select(one, zero);
            }
            for (rank, found) in ranks.iter().zip(&mut *found) {
                let past = under.simd_gt(K::wrap((rank - base) as i64));
                *found = past.select(splat(simd, K::MIN), vector).reduce_max().max(*found);
            }
        }
    }
    dispatch!(level, simd => body(simd, keys, base, ranks, found))
}

/// The bytes in one line of a tile of short rows: enough vectors to hide the latency between dependent steps.
pub const LINE_BYTES: usize = 256;

/// Orders each pair of lines of a tile, lane by lane.
pub fn exchange<K: Key>(level: Level, tile: &mut [K], pairs: &[[u8; 2]]) {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, tile: &mut [K], pairs: &[[u8; 2]]) {
        let (lanes, line) = (width::<K, S>(), LINE_BYTES / size_of::<K>());
        for &[low, high] in pairs {
            let (front, back) = tile.split_at_mut(usize::from(high) * line);
            let lows = front[usize::from(low) * line..][..line].chunks_exact_mut(lanes);
            for (low, high) in lows.zip(back[..line].chunks_exact_mut(lanes)) {
                let (a, b) = (load(simd, low), load(simd, high));
                a.min(b).store_slice(low);
                a.max(b).store_slice(high);
            }
        }
    }
    dispatch!(level, simd => body(simd, tile, pairs))
}

/// Replaces each of one line of keys by the number of the first line of a tile that has it in that lane.
pub fn find_lines<K: Key>(level: Level, order: Order<K>, raw: &[K], keys: &mut [K]) {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, order: Order<K>, raw: &[K], keys: &mut [K]) {
        let lanes = width::<K, S>();
        for (i, keys) in keys.chunks_exact_mut(lanes).enumerate() {
            let (wanted, mut first) = (load(simd, keys), splat(simd, K::wrap(0)));
            for (number, line) in raw.chunks_exact(LINE_BYTES / size_of::<K>()).enumerate().rev() {
                let equal = order.keys(simd, load(simd, &line[i * lanes..])).simd_eq(wanted);
                first = equal.select(splat(simd, K::wrap(number as i64)), first);
            }
            first.store_slice(keys);
        }
    }
    dispatch!(level, simd => body(simd, order, raw, keys))
}

/// Moves one line of keys, and one of their line numbers, on to the next in rank in each lane of a tile. The
/// least key and line -1 come before the first.
pub fn next_best<K: Key>(level: Level, tile: &[K], keys: &mut [K], numbers: &mut [K]) {
    #[inline(always)]
    fn body<K: Key, S: Simd>(simd: S, tile: &[K], keys: &mut [K], numbers: &mut [K]) {
        let lanes = width::<K, S>();
        for (i, (keys, numbers)) in
            keys.chunks_exact_mut(lanes).zip(numbers.chunks_exact_mut(lanes)).enumerate()
        {
            let (last, last_number) = (load(simd, keys), load(simd, numbers));
            let (mut best, mut best_number) = (splat(simd, K::MAX), last_number);
            for (number, line) in tile.chunks_exact(LINE_BYTES / size_of::<K>()).enumerate().rev() {
                let (key, number) = (load(simd, &line[i * lanes..]), splat(simd, K::wrap(number as i64)));
                let later = key.simd_gt(last) | (key.simd_eq(last) & number.simd_gt(last_number));
                let better = later & key.simd_le(best);
                (best, best_number) = (better.select(key, best), better.select(number, best_number));
            }
            best.store_slice(keys);
            best_number.store_slice(numbers);
        }
    }
    dispatch!(level, simd => body(simd, tile, keys, numbers))
}

/// The side of the squares that [`transpose`] moves: 16 bytes, which every level shuffles cheaply.
pub const fn square<K>() -> usize {
    16 / size_of::<K>()
}

/// Copies `len` elements of `rows` rows, both multiples of [`square`], from `first[i * stride + row]` to
/// `dense[row * pitch + i]`.
///
/// # Safety
/// Those elements are readable.
pub unsafe fn transpose<K: Key>(
    level: Level,
    from: (*const K, isize),
    shape: [usize; 2],
    to: (&mut [K], usize),
) {
    #[inline(always)]
    unsafe fn body<K: Key, S: Simd>(
        simd: S,
        (first, stride): (*const K, isize),
        [rows, len]: [usize; 2],
        (dense, pitch): (&mut [K], usize),
    ) {
        type Short<K, S> = <Vector<K, S> as SimdBase<S>>::Block;
        let side = square::<K>();
        for i in (0..len).step_by(side) {
            for row in (0..rows).step_by(side) {
                let mut lines = [Short::<K, S>::splat(simd, K::MIN); 16];
                for (step, line) in lines[..side].iter_mut().enumerate() {
                    let start = first.wrapping_offset((i + step) as isize * stride).wrapping_add(row);
                    prefetch(start.wrapping_offset(LINES_AHEAD * stride));
                    // SAFETY: `side` neighbouring rows' elements, which the caller vouches for.
                    *line =
                        Short::<K, S>::from_slice(simd, unsafe { std::slice::from_raw_parts(start, side) });
                }
                for _ in 0..side.ilog2() {
                    let old = lines;
                    for j in 0..side / 2 {
                        (lines[2 * j], lines[2 * j + 1]) = old[j].interleave(old[j + side / 2]);
                    }
                }
                for (step, line) in lines[..side].iter().enumerate() {
                    line.store_slice(&mut dense[(row + step) * pitch + i..][..side]);
                }
            }
        }
    }
    // SAFETY: passed on from the caller.
    dispatch!(level, simd => unsafe { body(simd, from, shape, to) })
}
