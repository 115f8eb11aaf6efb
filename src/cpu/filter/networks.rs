//! Small windows: a network is made for the call's own footprint and rank, and each of its steps runs along a
//! stretch of a line, in vectors.

use super::squares;
use super::tile::{BLOCK, Tile, Tiling, even_share, load, vector_axis, write_values};
use crate::cpu::select::key::{Key, Order, Vector};
use crate::cpu::{Cpu, number};
use crate::network::{Network, Point, Step};
use crate::problem::Filter;
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch};

/// The bytes of all registers, if they fit. With the lines that are read, they stay in the L1 cache.
const REGISTER_BYTES: usize = 16 << 10;
/// The most bytes in a tile's line, and the most lines of outputs in a plane and in a volume.
const LINE_BYTES: usize = 2048;
const LINES: [usize; 2] = [32, 12];

/// Where a stretch of keys is: at this place among the registers, or this far from the first window's corner.
#[derive(Clone, Copy)]
struct Operand {
    place: u32,
    is_input: bool,
}

struct Instruction {
    pair: [Operand; 2],
    lesser: Option<u32>,
    greater: Option<u32>,
}

pub struct Program {
    instructions: Vec<Instruction>,
    /// For each output of a group, its coordinates along the axes across the lines.
    results: Vec<([usize; 3], Operand)>,
    /// A group's extents along those.
    group: [usize; 3],
    /// The keys in a register.
    stretch: usize,
    room: usize,
}

/// Gives each result of a comparison a register, which is used again after its last reader. Returns their number.
fn allocate(network: &Network, registers: &mut [Option<usize>]) -> usize {
    let mut last_reader = vec![0; network.values];
    for (i, step) in network.steps.iter().enumerate() {
        if let Step::Compare { pair, .. } = step {
            pair.iter().for_each(|&value| last_reader[value as usize] = i);
        }
    }
    network.results.iter().for_each(|&(_, value)| last_reader[value as usize] = usize::MAX);
    let (mut free, mut count) = (Vec::new(), 0);
    for (i, step) in network.steps.iter().enumerate() {
        let Step::Compare { pair, lesser, greater } = step else { continue };
        free.extend(
            pair.iter()
                .filter(|&&value| last_reader[value as usize] == i)
                .filter_map(|&value| registers[value as usize]),
        );
        for &value in lesser.iter().chain(greater) {
            let register = free.pop().unwrap_or(count);
            count = count.max(register + 1);
            registers[value as usize] = Some(register);
        }
    }
    count
}

/// The few channels that each element of the first filtered axis has, if together they are one run in memory.
fn interleaved_channels(filter: &Filter) -> Option<u64> {
    let (axis, channels) = (filter.axes[0], filter.batch.first()?);
    let is_one_run = channels.stride == 1
        && channels.output_stride == 1
        && axis.output_stride == channels.extent
        && axis.stride == channels.extent as i64;
    is_one_run.then_some(channels.extent)
}

/// The outputs that a network makes at once along one of the filter's axes, unless the lines run along it.
fn group_along(filter: &Filter, axis: usize, grouped_axes: usize) -> usize {
    let axis = filter.axes[axis];
    if filter.axes.len() == 2 && filter.count <= 25 && axis.extent >= squares::HEIGHT as u64 {
        return squares::HEIGHT;
    }
    (1 << axis.reach.size.min(axis.extent).ilog2()).min(if grouped_axes == 1 { 16 } else { 4 })
}

/// The tiles, and the group along each of the filter's axes, unless sliding is quicker.
pub fn tiling(cpu: Cpu, filter: &Filter) -> Option<(Tiling<'_>, Point)> {
    let size = filter.dtype.size() as usize;
    let most_values = cpu.tuning.network_window[size.ilog2() as usize];
    let is_small = filter.count <= most_values && filter.axes.iter().all(|axis| axis.reach.size <= 256);
    let repays = filter.elements() >= cpu.tuning.network_outputs * filter.count;
    if filter.axes.len() > 3 || filter.min_count.is_some() || !is_small || !repays {
        return None;
    }
    let along = vector_axis(filter);
    let grouped = filter.axes.len() - usize::from(along < filter.axes.len());
    // A line shares nothing with its neighbours, so every output takes a whole network.
    if grouped == 0 && filter.count.pow(2) > 4 * most_values {
        return None;
    }
    let (mut group, mut outputs) = ([1; 3], vec![1; filter.axes.len() + filter.batch.len()]);
    for (i, axis) in filter.axes.iter().enumerate().filter(|&(i, _)| i != along) {
        let unit = group_along(filter, i, grouped);
        (group[i], outputs[i]) =
            (unit as u16, even_share(axis.extent, LINES[usize::from(grouped > 1)], unit));
    }
    let extent = filter.axes.iter().chain(&filter.batch).nth(along)?.extent;
    let Some(channels) = interleaved_channels(filter).filter(|_| along == 0) else {
        outputs[along] = even_share(extent, LINE_BYTES / size, BLOCK / size);
        return Some((Tiling::new(filter, outputs, along), group));
    };
    outputs[0] = even_share(extent, (LINE_BYTES / channels as usize).max(BLOCK) / size, BLOCK / size);
    outputs[filter.axes.len()] = channels as usize;
    let mut tiling = Tiling::new(filter, outputs, filter.axes.len());
    tiling.line_axes = 2;
    Some((tiling, group))
}

impl Program {
    pub fn new(tiling: &Tiling, group: Point) -> Self {
        let taps = tiling.filter.taps(&[1, 1 << 16, 1 << 32]);
        let taps: Vec<Point> = taps.map(|tap| [0, 16, 32].map(|shift| (tap >> shift) as u16)).collect();
        Self::assemble(&Network::new(&taps, tiling.filter.rank as usize, group), group, tiling)
    }

    fn assemble(network: &Network, group: Point, tiling: &Tiling) -> Self {
        let size = tiling.filter.dtype.size() as usize;
        let mut registers = vec![None; network.values];
        let count = allocate(network, &mut registers);
        let stretch = ((REGISTER_BYTES / BLOCK / count.max(1)).max(1) * BLOCK / size)
            .min(tiling.outputs[..tiling.line_axes].iter().product());
        let register = |value: u32| registers[value as usize].map(|register| (register * stretch) as u32);
        let mut operands: Vec<_> = (0..network.values as u32)
            .map(|value| Operand { place: register(value).unwrap_or(0), is_input: false })
            .collect();
        let mut instructions = Vec::new();
        for &step in &network.steps {
            match step {
                Step::Load { to, from } => {
                    let place: i64 = tiling
                        .filtered
                        .iter()
                        .zip(from)
                        .map(|(&axis, at)| tiling.pitches[axis] * i64::from(at))
                        .sum();
                    operands[to as usize] = Operand { place: place as u32, is_input: true };
                }
                Step::Compare { pair, lesser, greater } => instructions.push(Instruction {
                    pair: pair.map(|value| operands[value as usize]),
                    lesser: lesser.and_then(register),
                    greater: greater.and_then(register),
                }),
            }
        }
        let across_lines = |point: Point, otherwise: usize| {
            [0, 1, 2].map(|axis| {
                tiling
                    .filtered
                    .iter()
                    .position(|&own| own == tiling.line_axes + axis)
                    .map_or(otherwise, |i| point[i].into())
            })
        };
        Self {
            instructions,
            results: network
                .results
                .iter()
                .map(|&(at, value)| (across_lines(at, 0), operands[value as usize]))
                .collect(),
            group: across_lines(group, 1),
            stretch,
            room: tiling.values() + BLOCK + count * stretch,
        }
    }

    /// The keys of a tile and of the registers.
    pub fn room(&self) -> usize {
        self.room
    }

    /// # Safety
    /// The tile's outputs are this thread's to write, and `K` is as wide as they are.
    pub unsafe fn run<K: Key>(&self, level: Level, order: Order<K>, tile: &Tile, keys: &mut [K]) {
        let (inputs, registers) = keys[..self.room].split_at_mut(tile.tiling.values());
        let registers = registers.as_mut_ptr();
        let registers = registers.wrapping_byte_add(registers.addr().wrapping_neg() % BLOCK);
        tile.each_line(self.group, |place, index, at| {
            let bases = [registers.cast_const(), inputs[place..].as_ptr()];
            // SAFETY: a tile is made of whole groups and whole blocks, and `room` has every register.
            dispatch!(level, simd => unsafe { self.run_line(simd, order, tile, bases, (index, at)) });
        });
    }

    /// # Safety
    /// As for [`Self::run`], where a group of lines starts at the output `index`, and at the tile's coordinates `at`.
    #[inline(always)]
    unsafe fn run_line<K: Key, S: Simd>(
        &self,
        simd: S,
        order: Order<K>,
        tile: &Tile,
        [registers, corner]: [*const K; 2],
        (index, at): (i64, &[usize]),
    ) {
        let Tiling { filter, axes, line_axes, .. } = tile.tiling;
        for x in (0..tile.line_length()).step_by(self.stretch) {
            let (length, bases) =
                (self.stretch.min(tile.line_length() - x), [registers, corner.wrapping_add(x)]);
            // SAFETY: passed on from the caller.
            unsafe { execute(simd, &self.instructions, bases, length) };
            for (member, result) in &self.results {
                let across = (*line_axes..axes.len()).zip(member);
                if across.clone().any(|(axis, step)| at[axis] + step >= tile.outputs[axis]) {
                    continue;
                }
                let down: u64 = across.map(|(axis, &step)| step as u64 * axes[axis].output_stride).sum();
                let first =
                    number::at(filter.output, index + (down + x as u64 * axes[0].output_stride) as i64);
                // SAFETY: as above, and these outputs exist.
                unsafe {
                    let keys = std::slice::from_raw_parts(result.start(bases), length);
                    write_values(simd, order, keys, (first, axes[0].output_stride));
                }
            }
        }
    }
}

impl Operand {
    /// `bases` are the registers and the first window's corner.
    #[inline(always)]
    fn start<K>(self, bases: [*const K; 2]) -> *const K {
        std::hint::select_unpredictable(self.is_input, bases[1], bases[0]).wrapping_add(self.place as usize)
    }
}

/// # Safety
/// The blocks that cover `length` keys are readable from every operand, and writable from every register.
#[inline(always)]
unsafe fn execute<K: Key, S: Simd>(
    simd: S,
    instructions: &[Instruction],
    bases: [*const K; 2],
    length: usize,
) {
    let (lanes, block) = (Vector::<K, S>::LEN, BLOCK / size_of::<K>());
    for instruction in instructions {
        let (a, b) = (instruction.pair[0].start(bases), instruction.pair[1].start(bases));
        // A macro, since a closure would lose the level's target features.
        macro_rules! for_each_vector {
            ($($to:ident = $operation:ident),*) => {
                for first in (0..length.div_ceil(block)).map(|i| i * block) {
                    for i in (0..block / lanes).map(|i| first + i * lanes) {
                        // SAFETY: passed on from the caller. Both operands are read before a register is written.
                        unsafe {
                            let (a, b) = (load(simd, a.add(i)), load(simd, b.add(i)));
                            $(a.$operation(b).store_slice(std::slice::from_raw_parts_mut(bases[0].cast_mut().add($to as usize + i), lanes));)*
                        }
                    }
                }
            };
        }
        match (instruction.lesser, instruction.greater) {
            (Some(lesser), Some(greater)) => for_each_vector!(lesser = min, greater = max),
            (Some(lesser), None) => for_each_vector!(lesser = min),
            (None, Some(greater)) => for_each_vector!(greater = max),
            (None, None) => {}
        }
    }
}
