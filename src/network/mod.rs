//! Comparator networks that find one rank in each window of a group of neighbouring outputs.
//!
//! What all the group's windows share is sorted once, and the ranks that can no longer be the answer are dropped.
//! The group is then halved, and each half merges in what it newly shares (Adams 2021). The CPU runs a network
//! as it is. The build compiles a few, in sources.rs, so this file uses nothing else of the crate.

use std::collections::{BTreeMap, HashMap};

/// Coordinates, the fastest axis first.
pub type Point = [u16; 3];
/// The number of an input or of a step's result.
pub type Value = u32;

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Load {
        to: Value,
        from: Point,
    },
    /// At least one of the results is wanted.
    Compare {
        pair: [Value; 2],
        lesser: Option<Value>,
        greater: Option<Value>,
    },
}

#[derive(Debug)]
pub struct Network {
    pub steps: Vec<Step>,
    /// For each output of the group, its place and its result.
    pub results: Vec<(Point, Value)>,
    /// Every value's number is below this.
    pub values: usize,
}

/// The points of a box, the first axis running fastest.
pub fn points([width, height, depth]: Point) -> impl Iterator<Item = Point> {
    (0..depth).flat_map(move |z| (0..height).flat_map(move |y| (0..width).map(move |x| [x, y, z])))
}

impl Network {
    /// The output at `place` in the box `group` gets this rank among the inputs at `place + tap`.
    pub fn new(taps: &[Point], rank: usize, group: Point) -> Self {
        let mut builder = Builder { taps, ..Builder::default() };
        builder.descend([0; 3], group, &[], &[], rank);
        let Builder { mut steps, results, values, .. } = builder;
        let mut wanted = vec![false; values as usize];
        for &(_, value) in &results {
            wanted[value as usize] = true;
        }
        steps.reverse();
        steps.retain_mut(|step| match step {
            Step::Load { to, .. } => wanted[*to as usize],
            Step::Compare { pair, lesser, greater } => {
                *lesser = lesser.filter(|&value| wanted[value as usize]);
                *greater = greater.filter(|&value| wanted[value as usize]);
                let is_wanted = lesser.is_some() || greater.is_some();
                pair.iter().for_each(|&value| wanted[value as usize] |= is_wanted);
                is_wanted
            }
        });
        steps.reverse();
        Self { steps, results, values: values as usize }
    }
}

#[derive(Default)]
struct Builder<'a> {
    taps: &'a [Point],
    steps: Vec<Step>,
    results: Vec<(Point, Value)>,
    values: Value,
    /// The lesser of each pair that was compared. The greater has the next number.
    compared: HashMap<[Value; 2], Value>,
    /// The sets of points that are sorted already.
    runs: BTreeMap<Vec<Point>, Vec<Value>>,
}

fn without(all: &[Point], some: &[Point]) -> Vec<Point> {
    all.iter().copied().filter(|point| some.binary_search(point).is_err()).collect()
}

impl Builder<'_> {
    /// Serves the outputs of a box. Of the points `merged`, `core` has those that may still be the answer, in
    /// order, and `rank` no longer counts those that were dropped below them.
    fn descend(&mut self, corner: Point, group: Point, merged: &[Point], core: &[Value], rank: usize) {
        let shared = self.shared(corner, group);
        let fresh = self.sorted(&without(&shared, merged));
        let core = self.merge(core, &fresh);
        let dropped = rank.saturating_sub(self.taps.len() - shared.len());
        let (core, rank) = (&core[dropped..core.len().min(rank + 1)], rank - dropped);
        let axis = (0..3).rev().max_by_key(|&axis| group[axis]).unwrap_or(0);
        if group[axis] == 1 {
            return self.results.push((corner, core[rank]));
        }
        let (mut first, mut second, mut middle) = (group, group, corner);
        first[axis] /= 2;
        second[axis] -= first[axis];
        middle[axis] += first[axis];
        self.descend(corner, first, &shared, core, rank);
        self.descend(middle, second, &shared, core, rank);
    }

    /// The points in every window of a box of outputs, in order.
    fn shared(&self, corner: Point, group: Point) -> Vec<Point> {
        let mut all: Vec<Point> = Vec::new();
        for place in points(group) {
            all.extend(self.taps.iter().map(|tap| [0, 1, 2].map(|i| corner[i] + place[i] + tap[i])));
        }
        all.sort();
        let windows = points(group).count();
        all.chunk_by(|a, b| a == b).filter(|same| same.len() == windows).map(|same| same[0]).collect()
    }

    fn sorted(&mut self, set: &[Point]) -> Vec<Value> {
        if let Some(run) = self.runs.get(set) {
            return run.clone();
        }
        let run = match *set {
            [] => Vec::new(),
            [from] => {
                self.steps.push(Step::Load { to: self.values, from });
                self.values += 1;
                vec![self.values - 1]
            }
            _ => {
                let part = self.known_part(set).unwrap_or_else(|| half(set));
                let (first, second) = (self.sorted(&part), self.sorted(&without(set, &part)));
                self.merge(&first, &second)
            }
        };
        self.runs.insert(set.to_vec(), run.clone());
        run
    }

    /// The largest sorted set that is at least half of this one.
    fn known_part(&self, set: &[Point]) -> Option<Vec<Point>> {
        let from_first = self.runs.range(vec![set[0]]..).map(|(known, _)| known);
        from_first
            .take_while(|known| known[0] <= set[set.len() / 2])
            .filter(|known| known.len() > 1 && (set.len().div_ceil(2)..set.len()).contains(&known.len()))
            .filter(|known| known.iter().all(|point| set.binary_search(point).is_ok()))
            .max_by_key(|known| known.len())
            .cloned()
    }

    /// Batcher's odd-even merge, for runs of any lengths.
    fn merge(&mut self, a: &[Value], b: &[Value]) -> Vec<Value> {
        match (a, b) {
            ([], run) | (run, []) => return run.to_vec(),
            (&[a], &[b]) => return self.compare(a, b).to_vec(),
            _ => {}
        }
        let alternate = |run: &[Value], first| run.iter().copied().skip(first).step_by(2).collect::<Vec<_>>();
        let even = self.merge(&alternate(a, 0), &alternate(b, 0));
        let odd = self.merge(&alternate(a, 1), &alternate(b, 1));
        let mut merged = vec![even[0]];
        for i in 0..odd.len().max(even.len() - 1) {
            match (odd.get(i), even.get(i + 1)) {
                (Some(&a), Some(&b)) => merged.extend(self.compare(a, b)),
                (a, b) => merged.extend(a.or(b)),
            }
        }
        merged
    }

    fn compare(&mut self, a: Value, b: Value) -> [Value; 2] {
        let pair = [a.min(b), a.max(b)];
        let lesser = *self.compared.entry(pair).or_insert_with(|| {
            self.steps.push(Step::Compare {
                pair,
                lesser: Some(self.values),
                greater: Some(self.values + 1),
            });
            self.values += 2;
            self.values - 2
        });
        [lesser, lesser + 1]
    }
}

/// Cuts a set across its thinnest side. That leaves long lines, which other windows have too.
fn half(set: &[Point]) -> Vec<Point> {
    let bounds = |axis: usize| {
        set.iter().fold((u16::MAX, 0), |(low, high), point| (low.min(point[axis]), high.max(point[axis])))
    };
    let sides = (0..3).map(|axis| (axis, bounds(axis))).filter(|(_, (low, high))| low < high);
    let (axis, (low, high)) = sides.min_by_key(|(_, (low, high))| high - low).expect("two points differ");
    set.iter().copied().filter(|point| point[axis] <= (low + high) / 2).collect()
}
