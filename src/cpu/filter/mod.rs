//! Rank filters and the moving median. Each task turns a tile of the input into keys, with the border that its
//! windows reach, and runs one of the methods on it.

mod extremes;
mod histograms;
mod indices;
mod insertion;
mod networks;
mod results;
mod sliding;
#[macro_use]
mod squares;
mod threes;
mod tile;

use super::select::key::{Key, Order};
use super::{Cpu, pages};
use crate::error::Result;
use crate::problem::Filter;
use networks::Program;
use once_cell::sync::OnceCell;
use sliding::Slide;
use tile::Tiling;

/// # Safety
/// As for [`super::run`].
pub unsafe fn run(cpu: Cpu, filter: &Filter) -> Result<()> {
    // SAFETY: passed on from the caller, with a key as wide as an element.
    unsafe {
        match filter.dtype.size() {
            1 => run_with::<i8>(cpu, filter),
            2 => run_with::<i16>(cpu, filter),
            4 => run_with::<i32>(cpu, filter),
            _ => run_with::<i64>(cpu, filter),
        }
    }
}

#[derive(Default)]
struct Scratch<K> {
    /// A tile, and after it a network's registers.
    keys: Vec<K>,
    /// The same for a compiled network.
    squares: Vec<K>,
    sliding: sliding::Scratch<K>,
    counts: Vec<histograms::Counts<i16>>,
    wide_counts: Vec<histograms::Counts<i32>>,
}

enum Method {
    Extremes,
    Histograms,
    Threes,
    Squares,
    Network(Program),
    Insertion,
    Sliding,
}

fn choose(cpu: Cpu, filter: &Filter) -> (Tiling<'_>, Method) {
    if let Some(tiling) = threes::tiling(filter) {
        return (tiling, Method::Threes);
    }
    let networks = networks::tiling(cpu, filter);
    // A network shares a footprint's comparisons among neighbours, and reads a few channels as one line.
    let is_quicker = |_: &Tiling| {
        networks.as_ref().is_none_or(|(tiling, _)| filter.footprint.is_none() && tiling.line_axes == 1)
    };
    if let Some(tiling) = extremes::tiling(cpu, filter).filter(is_quicker) {
        return (tiling, Method::Extremes);
    }
    if let Some(tiling) = histograms::tiling(cpu, filter) {
        return (tiling, Method::Histograms);
    }
    match networks {
        Some((tiling, _)) if squares::serves(&tiling) => (tiling, Method::Squares),
        Some((tiling, group)) => {
            let program = Program::new(&tiling, group);
            (tiling, Method::Network(program))
        }
        None if insertion::serves(filter) => (sliding::tiling(cpu, filter), Method::Insertion),
        None => (sliding::tiling(cpu, filter), Method::Sliding),
    }
}

/// # Safety
/// As for [`run`], and `K` is as wide as an element.
unsafe fn run_with<K: Key>(cpu: Cpu, filter: &Filter) -> Result<()> {
    let elements = filter.elements() as usize;
    pages::populate(
        cpu.sized(elements),
        filter.output..filter.output + elements * filter.output_dtype().size() as usize,
    )?;
    // An output costs several times what an element of a reduction does.
    let cpu = cpu.sized(elements.saturating_mul(filter.count.min(64) as usize * size_of::<K>()) / 16);
    let (tiling, method) = choose(cpu, filter);
    let order = Order::<K>::ascending(filter.dtype, false);
    let room = match &method {
        Method::Network(program) => program.room(),
        Method::Extremes => tiling.values() + tile::BLOCK,
        // They read the input in their own ways.
        Method::Threes | Method::Squares if !filter.skips_nan && filter.indices == 0 => 0,
        _ => tiling.values(),
    };
    let slide = OnceCell::new();
    let slide = || slide.get_or_try_init(|| Slide::new(&tiling));
    cpu.each(
        cpu.split(tiling.count(), 1),
        &mut Scratch::default(),
        |scratch: &mut Scratch<K>, mut numbers| {
            let keys = super::scratch::take(&mut scratch.keys, room)?;
            numbers.try_for_each(|number| {
                let tile = tiling.tile(number);
                // SAFETY: the caller vouches for the buffers, and each tile has outputs of its own.
                unsafe {
                    if room > 0 {
                        tile.stage(cpu.level, order, &mut keys[..tiling.values()], tiling.line_values());
                    }
                    let skips_any = || filter.skips_nan && keys[..tiling.values()].contains(&K::MAX);
                    // A network has one rank, so a tile with NaNs to skip slides.
                    match &method {
                        Method::Extremes if filter.footprint.is_some() && !skips_any() => {
                            extremes::of_footprint(cpu.level, order, &tile, keys, slide()?.taps())
                        }
                        Method::Extremes if !skips_any() => {
                            let keys = &mut keys[..tiling.values()];
                            extremes::of_box(cpu.level, order, &tile, keys);
                            if filter.indices != 0 {
                                tile.stage(cpu.level, order, keys, tiling.line_values());
                            }
                        }
                        Method::Histograms if size_of::<K>() == 1 && filter.count > i16::MAX as u64 => {
                            histograms::run(cpu.level, order, &tile, keys, &mut scratch.wide_counts)?
                        }
                        Method::Histograms if size_of::<K>() == 1 => {
                            histograms::run(cpu.level, order, &tile, keys, &mut scratch.counts)?
                        }
                        Method::Threes if size_of::<K>() <= 4 => {
                            threes::run(cpu.level, order, &tile, &mut scratch.squares)?
                        }
                        Method::Squares if !skips_any() => squares::run(
                            cpu.level,
                            order,
                            &tile,
                            &mut scratch.squares,
                            &tiling.tile(number + 1),
                        )?,
                        Method::Network(program) if !skips_any() => {
                            program.run(cpu.level, order, &tile, keys)
                        }
                        Method::Insertion => insertion::run(order, &tile, keys),
                        _ => slide()?.run(
                            cpu.level,
                            order,
                            &tile,
                            &keys[..tiling.values()],
                            &mut scratch.sliding,
                        )?,
                    }
                    if filter.indices != 0 {
                        let (keys, entries) = (&keys[..tiling.values()], &mut scratch.sliding.entries);
                        indices::locate(cpu, slide()?.taps(), order, &tile, keys, entries)?;
                    }
                }
                Ok(())
            })
        },
    )
}
