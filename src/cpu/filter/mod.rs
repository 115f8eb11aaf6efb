//! Rank filters and the moving median. Each task turns a tile of the input into keys, with the border that its
//! windows reach, and runs one of the methods on it.

mod histograms;
mod insertion;
mod networks;
mod results;
mod sliding;
mod squares;
mod tile;

use super::select::key::{Key, Order};
use super::{Cpu, number, pages};
use crate::error::Result;
use crate::problem::Filter;
use networks::Program;
use once_cell::sync::OnceCell;
use sliding::Slide;
use tile::{Tile, Tiling};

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
    sliding: sliding::Scratch<K>,
    counts: Vec<histograms::Counts>,
}

enum Method {
    Histograms,
    Squares,
    Network(Program),
    Insertion,
    Sliding,
}

fn choose(cpu: Cpu, filter: &Filter) -> (Tiling<'_>, Method) {
    if let Some(tiling) = histograms::tiling(cpu, filter) {
        return (tiling, Method::Histograms);
    }
    match networks::tiling(cpu, filter) {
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
    let room = if let Method::Network(program) = &method { program.room() } else { tiling.values() };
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
                    tile.stage(cpu.level, order, keys);
                    let skips_any = || filter.skips_nan && keys[..tiling.values()].contains(&K::MAX);
                    // A network has one rank, so a tile with NaNs to skip slides.
                    match &method {
                        Method::Histograms if size_of::<K>() == 1 => {
                            histograms::run(cpu.level, order, &tile, keys, &mut scratch.counts)?
                        }
                        Method::Squares if !skips_any() => {
                            squares::run(cpu.level, order, &tile, keys, &tiling.tile(number + 1))
                        }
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
                        locate(slide()?.taps(), order, &tile, keys);
                    }
                }
                Ok(())
            })
        },
    )
}

/// Writes the index of each window's first element that holds its result.
///
/// # Safety
/// The tile's outputs are written, and its indices are this thread's to write.
unsafe fn locate<K: Key>(taps: &[u32], order: Order<K>, tile: &Tile, keys: &[K]) {
    let Tiling { filter, axes, .. } = tile.tiling;
    tile.each_line([1; 3], |place, index, _| {
        for x in 0..tile.line_length() {
            let (place, index) = (place + x, index + (x as u64 * axes[0].output_stride) as i64);
            // SAFETY: passed on from the caller.
            unsafe {
                let result = order.key(number::at::<K>(filter.output, index).read());
                let first = taps.iter().map(|&tap| place + tap as usize).find(|&place| keys[place] == result);
                number::at::<i64>(filter.indices, index)
                    .write(first.and_then(|place| tile.index_of(place)).unwrap_or(-1));
            }
        }
    });
}
