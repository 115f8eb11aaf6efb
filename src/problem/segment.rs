//! Selection within each segment of the first axis.

use super::{DType, Rows, Select, TopK};

/// Segment `s` is elements `offsets[s]..offsets[s + 1]` of each of the selection's rows, which are the features.
///
/// Its results for feature `f` are those of row `s * features + f` among `count * features`, laid out as [`TopK`] and
/// [`Select`] say. Indices count from the start of the whole row.
#[derive(Clone, Debug)]
pub struct Segments {
    pub selection: Selection,
    pub count: u64,
    /// `count + 1` of them. The CPU refuses those that fall or leave `0..=n`. The GPU clamps a segment's start to
    /// `0..=n`, and its end to `start..=n`, so that segments may overlap there.
    pub offsets: usize,
    pub offset_dtype: DType,
    /// The bits of an empty segment's median or quantile. Its index is -1.
    pub fill: u64,
}

/// What is selected, described for the whole first axis. That may be empty, and then has no address.
#[derive(Clone, Debug)]
pub enum Selection {
    /// Without lengths. `inner` is the number of features, and `k` may exceed any length.
    TopK(TopK),
    /// Neither a rank nor neighbours. Quantiles that give elements may have indices, and `single_precision` holds
    /// only for the segments of at most 2^24 values.
    Select(Select),
}

impl Segments {
    /// The whole input: a row for each feature.
    pub fn rows(&self) -> &Rows {
        match &self.selection {
            Selection::TopK(topk) => &topk.rows,
            Selection::Select(select) => &select.rows,
        }
    }

    pub fn features(&self) -> u64 {
        self.rows().count()
    }

    /// The elements of an output.
    pub fn results(&self) -> u64 {
        let each = match &self.selection {
            Selection::TopK(topk) => topk.k,
            Selection::Select(select) => select.target.count(),
        };
        self.count.saturating_mul(self.features()).saturating_mul(each)
    }
}
