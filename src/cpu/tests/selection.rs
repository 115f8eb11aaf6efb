//! Top-k and the median family give the bits that sorting gives.

use super::*;
use crate::problem::{Interpolation, NanRule, Problem, Quantiles, Rows, Select, Shape, Target, TopK};
use DType::*;
use prop::sample::select;

const DTYPES: [DType; 12] = [F16, BF16, F32, F64, I8, I16, I32, I64, U8, U16, U32, U64];

#[derive(Clone, Copy, Debug)]
enum Fill {
    AnyBits,
    Numbers,
    /// Zeros, infinities, NaNs and the ends of the integers.
    Edges,
    /// Numbers, with an edge here and there.
    Sprinkled,
    Constant,
    LowBits,
    Ascending,
    Descending,
    Periodic,
}

fn fills() -> impl Strategy<Value = Fill> {
    use Fill::*;
    select(&[AnyBits, Numbers, Edges, Sprinkled, Constant, LowBits, Ascending, Descending, Periodic][..])
}

/// A buffer, and its rows along `axes`.
fn input(rng: &mut TestRng, dtype: DType, extents: &[i64], axes: u32, fill: Fill) -> (Buffer, Rows) {
    let layout = Layout::random(rng, extents, true);
    let sign = 1 << (8 * dtype.size() - 1);
    let infinity = number::infinity(dtype).unwrap_or(1);
    let edges =
        [0, sign, sign - 1, u64::MAX, infinity, infinity | sign, infinity + 1, infinity - 1, sign | 1];
    let number =
        |value: f64| if dtype.is_float() { number::from_f64(dtype, value) } else { value as i64 as u64 };
    let (constant, period) = (edges[rng.random_range(0..edges.len())], rng.random_range(2..70));
    let mut buffer = Buffer::filled(dtype, layout.len, |i| match fill {
        Fill::AnyBits => rng.next_u64(),
        Fill::Edges => edges[rng.random_range(0..edges.len())],
        Fill::Sprinkled if rng.random_bool(0.02) => edges[rng.random_range(0..edges.len())],
        Fill::Numbers | Fill::Sprinkled => number(rng.random_range(-1000.0..1000.0)),
        Fill::Constant => constant,
        Fill::LowBits => number(64.0) + rng.random_range(0..5),
        Fill::Ascending => number(i as f64 - 50.0),
        Fill::Descending => number(50.0 - i as f64),
        Fill::Periodic => number((i % period) as f64),
    });
    let shape = Shape::new(extents).unwrap();
    let rows =
        Rows { address: layout.address(&mut buffer), ..Rows::new(dtype, &shape, &layout.strides, axes) };
    (buffer, rows)
}

fn targets(rng: &mut TestRng, n: u64) -> (Target, NanRule) {
    use Interpolation::*;
    let nan = if rng.random() { NanRule::Spreads } else { NanRule::Skipped };
    match rng.random_range(0..5) {
        0 => (Target::LowerMedian, nan),
        1 => (Target::MeanMedian, nan),
        2 => (Target::Rank([0, n - 1, rng.random_range(0..n)][rng.random_range(0..3)]), NanRule::RanksLast),
        _ => {
            let (count, single_precision) = ([1, 2, 3, 7, 40][rng.random_range(0..5)], rng.random());
            let mut q = || [0.0, 0.5, 1.0, rng.random::<f32>().into()][rng.random_range(0..9).min(3)];
            let host = (0..count).map(|_| q()).collect();
            let interpolation = [Linear, Lower, Higher, Nearest, Midpoint][rng.random_range(0..5)];
            (
                Target::Quantiles(Quantiles {
                    count,
                    host,
                    device: 0,
                    dtype: F32,
                    single_precision,
                    interpolation,
                    on_host: true,
                    gives_elements: false,
                    neighbours: None,
                    weights: None,
                }),
                nan,
            )
        }
    }
}

/// The values and indices that `run` writes, given their addresses.
fn outputs(dtypes: [DType; 2], len: u64, run: impl FnOnce(usize, usize)) -> Vec<(u64, u64)> {
    let [mut values, mut indices] = dtypes.map(|dtype| Buffer::new(dtype, len as usize));
    run(values.address(), indices.address());
    values.bits().into_iter().zip(indices.bits()).collect()
}

fn check_topk(dtype: DType, extents: &[i64], fill: Fill, seed: u64) {
    let rng = &mut rng(seed);
    let axis = rng.random_range(0..extents.len());
    let (_input, rows) = input(rng, dtype, extents, 1 << axis, fill);
    let (n, length_dtype) = (rows.n(), if rng.random() { I32 } else { I64 });
    let mut length = |_| rng.random_range(-2..n as i64 + 3) as u64;
    let mut lengths = Buffer::filled(length_dtype, rows.count() as usize, &mut length);
    let problem = TopK {
        rows,
        k: [1, n, rng.random_range(1..=n), rng.random_range(1..=n.isqrt())][rng.random_range(0..6).min(3)],
        inner: extents[axis + 1..].iter().product::<i64>() as u64,
        smallest: rng.random(),
        sorted: rng.random(),
        by_magnitude: rng.random_bool(0.3),
        lengths: if rng.random_bool(0.3) { lengths.address() } else { 0 },
        length_dtype,
        values: 0,
        indices: 0,
        index_dtype: if rng.random() { I32 } else { I64 },
    };
    let (k, inner) = (problem.k as usize, problem.inner as usize);
    let results = |run: &dyn Fn(TopK)| {
        let run = |values, indices| run(TopK { values, indices, ..problem.clone() });
        let mut results = outputs([dtype, problem.index_dtype], rows.count() * problem.k, run);
        for first in (0..rows.count() as usize).map(|row| row / inner * k * inner + row % inner) {
            let mut row: Vec<_> = (0..k).map(|j| results[first + j * inner]).collect();
            row.sort_by_key(|&(_, index)| if problem.sorted { 0 } else { index });
            (0..k).for_each(|j| results[first + j * inner] = row[j]);
        }
        results
    };
    // SAFETY: every buffer outlives the call, here and below.
    let expected = results(&|p| (0..rows.count()).for_each(|row| unsafe { sorting::topk(&p, row) }));
    for cpu in TUNINGS.into_iter().flat_map(cpus) {
        // SAFETY: as above.
        let found = results(&|p| unsafe { cpu.run(&Problem::TopK(p)) }.unwrap());
        assert!(found == expected, "{cpu:?} {problem:?}");
    }
}

fn check_median(dtype: DType, extents: &[i64], fill: Fill, seed: u64) {
    let rng = &mut rng(seed);
    let axes = rng.random_range(1..1 << extents.len());
    let (_input, rows) = input(rng, dtype, extents, axes, fill);
    let (target, nan) = targets(rng, rows.n());
    let indexed = !target.interpolates() && rng.random_bool(0.7);
    let problem = Select {
        rows,
        target,
        nan,
        values: 0,
        values_f64: rng.random(),
        indices: 0,
        index_dtype: if rng.random() { I32 } else { I64 },
    };
    let results = |run: &dyn Fn(Select)| {
        let run = |values, indices| {
            run(Select { values, indices: indices * usize::from(indexed), ..problem.clone() })
        };
        outputs([problem.value_dtype(), problem.index_dtype], rows.count() * problem.target.count(), run)
    };
    // SAFETY: every buffer outlives the call, here and below.
    let expected = results(&|p| (0..rows.count()).for_each(|row| unsafe { sorting::select(&p, row) }));
    for cpu in TUNINGS.into_iter().flat_map(cpus) {
        // SAFETY: as above.
        let found = results(&|p| unsafe { cpu.run(&Problem::Select(p)) }.unwrap());
        assert!(found == expected, "{cpu:?} {problem:?}");
    }
}

proptest! {
    #![proptest_config(config(600))]

    #[test]
    fn topk_is_the_stable_sort(dtype in select(&DTYPES[..]), extents in extents(3000), fill in fills(), seed: u64) {
        check_topk(dtype, &extents, fill, seed);
    }

    #[test]
    fn medians_are_the_stable_sort(dtype in select(&DTYPES[..]), extents in extents(3000), fill in fills(), seed: u64) {
        check_median(dtype, &extents, fill, seed);
    }
}

proptest! {
    #![proptest_config(config(24))]

    #[test]
    fn long_rows_are_exact(
        dtype in select(&DTYPES[..]),
        extents in select(vec![vec![16_384], vec![16_385], vec![150_001], vec![17_000, 5], vec![4200, 18]]),
        fill in fills(),
        seed: u64,
    ) {
        check_topk(dtype, &extents, fill, seed);
        check_median(dtype, &extents, fill, seed);
    }
}

#[test]
fn every_network_sorts() {
    for n in 1..=TUNING.lane_row as i64 + 1 {
        let rng = &mut rng(n as u64);
        let (_input, rows) = input(rng, I8, &[40, n], 2, Fill::AnyBits);
        let host = (0..n).map(|rank| rank as f64 / (n - 1).max(1) as f64).collect();
        let interpolation = Interpolation::Nearest;
        let all = Quantiles {
            count: n as u64,
            host,
            device: 0,
            dtype: F64,
            single_precision: false,
            interpolation,
            on_host: true,
            gives_elements: false,
            neighbours: None,
            weights: None,
        };
        let problem = |values| {
            let target = Target::Quantiles(all.clone());
            Select {
                rows,
                target,
                nan: NanRule::Spreads,
                values,
                values_f64: false,
                indices: 0,
                index_dtype: I64,
            }
        };
        let results =
            |run: &dyn Fn(Select)| outputs([F64, I64], 40 * n as u64, |values, _| run(problem(values)));
        // SAFETY: every buffer outlives the call, here and below.
        let expected = results(&|p| (0..40).for_each(|row| unsafe { sorting::select(&p, row) }));
        // SAFETY: as above.
        assert!(results(&|p| unsafe { crate::cpu::run(&Problem::Select(p), 1) }.unwrap()) == expected, "{n}");
    }
}

#[test]
fn narrow_results_are_rounded_once() {
    // Each lies just past a tie, and on it once rounded to float32.
    assert_eq!(number::from_f64(F16, 1.0 + 2f64.powi(-11) + 2f64.powi(-40)), 0x3c01);
    assert_eq!(number::from_f64(BF16, -1.0 - 2f64.powi(-8) - 2f64.powi(-40)), 0xbf81);
    assert_eq!(number::from_f64(F16, 65520.0 - 1e-9), 0x7bff);
    assert_eq!(number::from_f64(BF16, 1e300), 0x7f80);
    assert_eq!(number::canonical(F16, -1e-300), 0);
}
