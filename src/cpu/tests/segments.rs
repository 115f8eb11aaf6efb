//! However segments are shared out, and whichever method takes each, they give what each gives as a row.

use super::*;
use crate::problem::{Dim, NanRule, Problem, Rows, Segments, Select, Selection, Shape, Target, TopK};

/// `k` 0 stands for the lower median.
fn selection(rows: Rows, k: u64, skips: bool, [values, indices]: &mut [Buffer; 2]) -> Selection {
    let (values, indices, index_dtype) = (values.address(), indices.address(), DType::I64);
    if k == 0 {
        let (target, nan) = (Target::LowerMedian, if skips { NanRule::Skipped } else { NanRule::Spreads });
        return Selection::Select(Select {
            rows,
            target,
            nan,
            values,
            values_f64: false,
            indices,
            index_dtype,
        });
    }
    Selection::TopK(TopK {
        rows,
        k,
        inner: rows.count(),
        smallest: skips,
        sorted: true,
        by_magnitude: false,
        lengths: 0,
        length_dtype: DType::I64,
        values,
        indices,
        index_dtype,
    })
}

fn outputs(dtype: DType, len: usize) -> [Buffer; 2] {
    [Buffer::new(dtype, len), Buffer::new(DType::I64, len)]
}

/// The bits of the values, and the indices.
fn one_by_one(whole: Rows, offsets: &[u64], k: u64, skips: bool) -> [Vec<u64>; 2] {
    let (features, stride) = (whole.count() as usize, whole.reduced.innermost().stride);
    let [mut values, mut indices] = [Vec::new(), Vec::new()];
    for (segment, &[start, end]) in offsets.windows(2).filter_map(|pair| pair.first_chunk()).enumerate() {
        if end > start {
            let address = whole.address as i64 + start as i64 * stride * whole.dtype.size() as i64;
            let reduced = [Dim { extent: end - start, stride }].into_iter().collect();
            let (rows, k) = (Rows { address: address as usize, reduced, ..whole }, k.min(end - start));
            let mut found = outputs(whole.dtype, features * k.max(1) as usize);
            let problem = match selection(rows, k, skips, &mut found) {
                Selection::TopK(topk) => Problem::TopK(topk),
                Selection::Select(select) => Problem::Select(select),
            };
            // SAFETY: the rows are part of the input, and the outputs have room for their results.
            unsafe { crate::cpu::run(&problem, 1) }.unwrap();
            values.extend(found[0].bits());
            indices.extend(found[1].bits().iter().map(|index| start + index));
        }
        let len = (segment + 1) * features * k.max(1) as usize;
        values.resize(len, 0);
        indices.resize(len, u64::MAX);
    }
    [values, indices]
}

proptest! {
    #![proptest_config(config(150))]

    #[test]
    fn segments_give_what_rows_do(
        lengths in prop::collection::vec(prop_oneof![12 => 0..8u64, 6 => 8..135u64, 1 => 135..2000u64], 1..30),
        features in prop_oneof![4 => Just(1), 3 => 2..12i64, 1 => 60..70i64],
        dtype in prop::sample::select(&[DType::I8, DType::F16, DType::F32, DType::U64][..]),
        k in prop_oneof![3 => Just(0), 2 => 1..10u64, 1 => 10..150u64],
        (skips, seed) in any::<(bool, u64)>(),
    ) {
        let mut rng = rng(seed);
        let ends = lengths.iter().scan(1, |end, length| {
            *end += length;
            Some(*end)
        });
        let offsets: Vec<u64> = std::iter::once(1).chain(ends).collect();
        let extents = [offsets[lengths.len()] as i64 + 2, features];
        let (layout, mask) = (Layout::random(&mut rng, &extents, true), if seed & 1 == 0 { 7 } else { u64::MAX });
        let mut input = Buffer::filled(dtype, layout.len, |_| rng.next_u64() & mask);
        let mut stored = Buffer::filled(DType::I32, offsets.len(), |i| offsets[i]);
        let rows = Rows::new(dtype, &Shape::new(&extents).unwrap(), &layout.strides, 1);
        let rows = Rows { address: layout.address(&mut input), ..rows };
        let expected = one_by_one(rows, &offsets, k, skips);
        for cpu in TUNINGS.into_iter().flat_map(cpus) {
            let mut found = outputs(dtype, expected[0].len());
            let problem = Segments {
                selection: selection(rows, k, skips, &mut found),
                count: lengths.len() as u64,
                offsets: stored.address(),
                offset_dtype: DType::I32,
                fill: 0,
            };
            // SAFETY: the buffers have the sizes that the problem describes.
            unsafe { cpu.run(&Problem::Segments(problem)) }.unwrap();
            prop_assert!(found.each_ref().map(Buffer::bits) == expected, "{cpu:?}");
        }
    }
}
