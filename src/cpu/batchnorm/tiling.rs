//! Cutting the elements into tiles for threads, and tiles into blocks for the kernels.
//!
//! In row-major order the elements form a matrix whose rows hold every channel a whole number of times, so each
//! column belongs to one channel. A tile is some columns of some rows. Where a channel's runs are short, a tile
//! spans many channels. Where they are long it stays in one, and each run is folded into a narrow block.
//! Without a mask or a gate's bits, long runs go to [`super::runs`] instead.

use super::element::LANES;
use super::kernels::DEPTH;
use crate::cpu::threads::pieces;
use crate::problem::BatchNorm;
use std::ops::Range;

/// The most columns in a block, so that its tables stay in the L1 cache.
pub const WIDEST: usize = 1024;
/// Short rows are joined until they are this wide, so that the loop along a row is worth starting.
const NARROWEST: usize = 64;
/// The columns of a folded run: enough independent sums to hide the latency of an addition.
const FOLDED: usize = 64;
/// Under this many rows, filling the tables is a large part of a tile's cost.
const FEW_ROWS: usize = 16;
/// Each column of a tile costs as much as some tens of elements. So a wide tile is as deep as one of this width.
const CHEAP_COLUMNS: usize = 128;
/// The most elements in a block, so that any copies of it stay in the L2 cache.
const BLOCK: usize = 16 * WIDEST;

pub struct Tiling {
    elements: usize,
    inner: usize,
    /// The columns of the matrix. Its last row may be cut short.
    pitch: usize,
    /// The most columns and rows in a tile.
    strip: usize,
    band: usize,
    /// Whether each tile stays in one channel.
    folded: bool,
}

pub struct Tile {
    pub columns: Range<usize>,
    rows: Range<usize>,
}

/// Where a block is. Its element (r, c) has the row-major index `start + r * pitch + c`.
#[derive(Clone, Copy)]
pub struct Span {
    pub start: usize,
    pub rows: usize,
    pub pitch: usize,
    /// Whole vectors, less than one, or part of a run.
    pub width: usize,
    /// Where in the tables its first column is, or its first run.
    pub column: usize,
}

impl Tiling {
    /// About `tasks` tiles, but none that is needlessly under `least` elements. There must be elements.
    pub fn new(problem: &BatchNorm, long_run: usize, tasks: usize, least: usize, transposes: bool) -> Self {
        let (outer, inner) = (problem.outer() as usize, problem.inner() as usize);
        let period = problem.statistics() as usize * inner;
        let elements = outer * period;
        let size = elements.div_ceil(tasks).max(least);
        // With few rows, tables are used too little to pay for themselves, so shorter runs count as long.
        let folded = inner >= long_run * outer.clamp(FEW_ROWS / 4, FEW_ROWS) / FEW_ROWS;
        let (pitch, strip) = if folded {
            (period, inner.div_ceil(inner.div_ceil(size)).next_multiple_of(FOLDED))
        } else {
            // Rows of whole vectors leave nothing ragged but the very end, and a gate's bits rely on that.
            let doublings = LANES.ilog2().saturating_sub(period.trailing_zeros());
            // But joined rows need wider tables, which only many rows pay for, and their strips cannot be transposed.
            let is_short = period < if transposes || outer < LANES * FEW_ROWS { NARROWEST } else { WIDEST };
            let aligned = if is_short || problem.relu_bits != 0 { period << doublings } else { period };
            let pitch = aligned * NARROWEST.div_ceil(aligned);
            (pitch, pitch.div_ceil(pitch.div_ceil(WIDEST)).next_multiple_of(LANES))
        };
        let band = size.div_ceil(strip).max(if folded { 1 } else { least / CHEAP_COLUMNS });
        Self { elements, inner, pitch, strip, band: band.next_multiple_of(DEPTH), folded }
    }

    pub fn tiles(&self) -> impl ExactSizeIterator<Item = Tile> {
        // No strip crosses the end of a stretch.
        let stretch = if self.folded { self.inner } else { self.pitch.min(self.elements) };
        let (rows, per_stretch) = (self.elements.div_ceil(self.pitch), stretch.div_ceil(self.strip));
        let (strips, bands) =
            (self.pitch.min(self.elements) / stretch * per_stretch, rows.div_ceil(self.band));
        (0..strips * bands).map(move |i| {
            let (strip, row) = (i / bands, i % bands * self.band);
            let (base, start) = (strip / per_stretch * stretch, strip % per_stretch * self.strip);
            let columns = base + start..base + stretch.min(start + self.strip);
            Tile { columns, rows: row..rows.min(row + self.band) }
        })
    }

    pub fn is_deep(&self) -> bool {
        self.folded || self.elements > FEW_ROWS * self.pitch
    }

    /// The columns in a tile's tables, with room for a ragged block's padding.
    pub fn table_width(&self) -> usize {
        if self.folded { FOLDED } else { self.strip }
    }

    /// The most runs that a tile touches.
    pub fn most_runs(&self) -> usize {
        if self.folded { 1 } else { self.strip.min(self.strip / self.inner + 2) }
    }

    /// Each run that a tile touches: its channel, and its columns in the tables.
    pub fn runs(&self, tile: &Tile, channels: usize) -> impl Iterator<Item = (usize, Range<usize>)> + use<> {
        let (inner, start) = (self.inner, tile.columns.start);
        let (width, first) =
            if self.folded { (FOLDED, FOLDED) } else { (tile.columns.len(), inner - start % inner) };
        let next = move |(channel, run): &(usize, Range<usize>)| {
            let channel = if channel + 1 == channels { 0 } else { channel + 1 };
            (run.end < width).then(|| (channel, run.end..width.min(run.end + inner)))
        };
        std::iter::successors(Some((start / inner % channels, 0..first.min(width))), next)
    }

    /// Whether each column is a run.
    pub fn has_single_columns(&self) -> bool {
        self.inner == 1 && !self.folded
    }

    /// With single columns: each stretch of a tile's consecutive channels, and its columns in the tables.
    pub fn stretches(&self, tile: &Tile, channels: usize) -> impl Iterator<Item = [Range<usize>; 2]> + use<> {
        let (width, mut first, mut done) = (tile.columns.len(), tile.columns.start % channels, 0);
        std::iter::from_fn(move || {
            let len = (channels - first).min(width - done);
            let stretch = [first..first + len, done..done + len];
            (first, done) = (0, done + len);
            (len > 0).then_some(stretch)
        })
    }

    /// A tile's channels, if their own tables can serve as the tile's.
    pub fn own_channels(&self, tile: &Tile, channels: usize) -> Option<Range<usize>> {
        let first = tile.columns.start % channels;
        let fits = first + tile.columns.len().next_multiple_of(LANES) <= channels;
        (self.has_single_columns() && fits).then(|| first..first + tile.columns.len())
    }

    /// Visits a tile's blocks. If `aligned`, those of whole vectors start at multiples of [`LANES`].
    pub fn spans<E>(
        &self,
        tile: &Tile,
        aligned: bool,
        mut visit: impl FnMut(Span) -> Result<(), E>,
    ) -> Result<(), E> {
        let (pitch, width) = (self.pitch, tile.columns.len());
        let start_of = |row: usize| row * pitch + tile.columns.start;
        // Some rows at once, as whole vectors and then the rest.
        let mut block = |start: usize, rows: usize, pitch: usize, width: usize| {
            let whole = width / LANES * LANES;
            [(0, whole), (whole, width - whole)].into_iter().filter(|&(_, width)| width > 0).try_for_each(
                |(column, width)| visit(Span { start: start + column, rows, pitch, width, column }),
            )
        };
        if self.folded {
            for start in tile.rows.clone().map(start_of) {
                let head = if aligned { (start.next_multiple_of(LANES) - start).min(width) } else { 0 };
                let lines = (width - head) / FOLDED;
                block(start, 1, FOLDED, head)?;
                for lines in pieces(0..lines, BLOCK / FOLDED) {
                    block(start + head + lines.start * FOLDED, lines.len(), FOLDED, FOLDED)?;
                }
                block(start + head + lines * FOLDED, 1, FOLDED, (width - head) % FOLDED)?;
            }
            return Ok(());
        }
        let full = tile.rows.end.min(self.elements / pitch);
        for rows in pieces(tile.rows.start..full, BLOCK / self.strip / DEPTH * DEPTH) {
            block(start_of(rows.start), rows.len(), pitch, width)?;
        }
        if full < tile.rows.end {
            block(start_of(full), 1, pitch, width.min(self.elements.saturating_sub(start_of(full))))?;
        }
        Ok(())
    }
}
