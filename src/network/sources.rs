//! Part of the build script, and not of the crate: writes the networks that are compiled, for the GPU and the CPU.

#[allow(dead_code)]
#[path = "mod.rs"]
mod network;

use network::{Network, Point, Step, points};
use std::fmt::{Result, Write};

/// Each window, and the group of outputs that one of a GPU's threads makes.
const MEDIANS: [(Point, Point); 11] = [
    ([3, 3, 1], [4, 4, 1]),
    ([5, 5, 1], [4, 4, 1]),
    ([7, 7, 1], [4, 4, 1]),
    ([9, 9, 1], [4, 4, 1]),
    ([11, 11, 1], [4, 4, 1]),
    ([3, 3, 3], [4, 2, 2]),
    ([3, 1, 1], [8, 1, 1]),
    ([5, 1, 1], [8, 1, 1]),
    ([7, 1, 1], [8, 1, 1]),
    ([15, 1, 1], [8, 1, 1]),
    ([31, 1, 1], [8, 1, 1]),
];

fn write_median(text: &mut String, window: Point, group: Point) -> Result {
    let taps: Vec<_> = points(window).collect();
    let network = Network::new(&taps, taps.len() / 2, group);
    let ([x, y, z], [width, height, depth]) = (window, group);
    writeln!(text, "template <> struct MedianNetwork<{x}, {y}, {z}> {{")?;
    writeln!(text, "static constexpr int WIDTH = {width}, HEIGHT = {height}, DEPTH = {depth};")?;
    writeln!(text, "template <class C, class Load, class Word>")?;
    writeln!(text, "static DEVICE void run(Load load, Word (&out)[DEPTH][HEIGHT][WIDTH]) {{")?;
    let mut exchanges = 0;
    for step in network.steps {
        match step {
            Step::Load { to, from: [x, y, z] } => writeln!(text, "const Word v{to} = load({x}, {y}, {z});")?,
            Step::Compare { pair: [a, b], lesser, greater } => {
                if let Some(lesser) = lesser {
                    writeln!(text, "const Word v{lesser} = C::least(v{a}, v{b});")?;
                }
                let Some(greater) = greater else { continue };
                exchanges += usize::from(lesser.is_some());
                match lesser {
                    Some(lesser) => writeln!(
                        text,
                        "const Word v{greater} = C::other(v{a}, v{b}, v{lesser}, {});",
                        exchanges % 4
                    )?,
                    None => writeln!(text, "const Word v{greater} = C::greatest(v{a}, v{b});")?,
                }
            }
        }
    }
    for ([x, y, z], value) in network.results {
        writeln!(text, "out[{z}][{y}][{x}] = v{value};")?;
    }
    writeln!(text, "}}\n}};")
}

/// `networks.h`, for kernels/filter.
pub fn header() -> String {
    let mut text = "#pragma once\ntemplate <int X, int Y, int Z> struct MedianNetwork;\n".to_owned();
    for (window, group) in MEDIANS {
        write_median(&mut text, window, group).unwrap();
    }
    text
}

/// The outputs, one below the other, that the CPU makes at once.
const SQUARE_GROUP: u16 = 4;

fn write_square(text: &mut String, side: u16) -> Result {
    let taps: Vec<_> = points([side, side, 1]).collect();
    let network = Network::new(&taps, taps.len() / 2, [1, SQUARE_GROUP, 1]);
    writeln!(text, "macro_rules! median_{side} {{ ($key_at:ident) => {{{{")?;
    for step in network.steps {
        match step {
            Step::Load { to, from: [x, y, _] } => writeln!(text, "let v{to} = $key_at!({x}, {y});")?,
            Step::Compare { pair: [a, b], lesser, greater } => {
                lesser.iter().try_for_each(|lesser| writeln!(text, "let v{lesser} = v{a}.min(v{b});"))?;
                greater.iter().try_for_each(|greater| writeln!(text, "let v{greater} = v{a}.max(v{b});"))?;
            }
        }
    }
    let results: Vec<_> = network.results.iter().map(|(_, value)| format!("v{value}")).collect();
    writeln!(text, "[{}]\n}}}}}}", results.join(", "))
}

/// `squares.rs`, for src/cpu/filter.
pub fn squares() -> String {
    let mut text = format!("pub const HEIGHT: usize = {SQUARE_GROUP};\n");
    for side in [3, 5] {
        write_square(&mut text, side).unwrap();
    }
    text
}
