//! Networks and sliding windows give the ranks that sorting each window gives.

use super::*;
use crate::problem::{Border, Filter, Problem, Reach, Shape};
use prop::sample::select;

const SLIDING: Tuning = Tuning { network_window: [0; 4], ..EAGER };

fn sorted_result(filter: &Filter, index: u64) -> u64 {
    let pitches = crate::problem::dense_pitches(filter.axes.iter().map(|axis| axis.reach.size));
    let own = |axis: &crate::problem::FilterAxis| (index / axis.output_stride % axis.extent) as i64;
    let image: i64 = filter.batch.iter().map(|axis| own(axis) * axis.stride).sum();
    let bits_of = |tap: i64| {
        let steps = filter.axes.iter().zip(&pitches).map(|(axis, pitch)| {
            Some(
                axis.source(own(axis) + tap / pitch % axis.reach.size as i64 - axis.reach.before as i64)?
                    * axis.stride,
            )
        });
        // SAFETY: an element of the input.
        steps.sum::<Option<i64>>().map_or(filter.fill, |offset| unsafe {
            number::load_bits(filter.dtype, filter.input, image + offset)
        })
    };
    let mut window: Vec<_> = filter.taps(&pitches).map(bits_of).collect();
    window.sort_by(|&a, &b| number::to_f64(filter.dtype, a).total_cmp(&number::to_f64(filter.dtype, b)));
    window[filter.rank as usize]
}

proptest! {
    #![proptest_config(config(300))]

    #[test]
    fn filters_agree_with_sorting(
        extents in extents(600),
        dtype in select(&[DType::U8, DType::I8, DType::F16, DType::I32, DType::F32, DType::F64][..]),
        seed in any::<u64>(),
    ) {
        let mut rng = rng(seed);
        let layout = Layout::random(&mut rng, &extents, true);
        let mut input = Buffer::filled(dtype, layout.len, |_| match dtype.is_float() {
            true => number::canonical(dtype, rng.random_range(-9.0..9.0)),
            false => rng.next_u64(),
        });
        let reach = |_| {
            let longest = if rng.random_bool(0.2) { 1 } else { [30, 9, 4, 3][extents.len() - 1] };
            let size = rng.random_range(1..=longest);
            let borders = [Border::Reflect, Border::Constant, Border::Nearest, Border::Mirror, Border::Wrap];
            Reach { size, before: rng.random_range(0..size), border: borders[rng.random_range(0..borders.len())] }
        };
        let reaches: Vec<_> = extents.iter().map(reach).collect();
        let mut filter = Filter::new(dtype, &Shape::new(&extents).unwrap(), &layout.strides, &reaches);
        if rng.random_bool(0.3) {
            let marks: Vec<_> = (0..filter.count).map(|i| i == filter.count / 2 || rng.random()).collect();
            filter.count = marks.iter().filter(|&&mark| mark).count() as u64;
            filter.footprint = Some(marks);
        }
        let ranks = [0, filter.count - 1, filter.count / 2, rng.random_range(0..filter.count)];
        (filter.input, filter.rank) = (layout.address(&mut input), ranks[rng.random_range(0..ranks.len())]);
        let expected: Vec<_> = (0..filter.elements()).map(|index| sorted_result(&filter, index)).collect();
        for cpu in [&TUNING, &EAGER, &SLIDING].into_iter().flat_map(cpus) {
            let mut output = Buffer::new(dtype, expected.len());
            // SAFETY: the buffers have the problem's sizes.
            unsafe { cpu.run(&Problem::Filter(Filter { output: output.address(), ..filter.clone() })) }.unwrap();
            prop_assert_eq!(&output.bits(), &expected, "{:?} {:?}", cpu, filter);
        }
    }
}
