//! Segments have one strategy, since only the device knows their lengths. It launches a kernel for each class of
//! length that the input is long enough to hold.

use super::run::Run;
use super::topk::sort::Sort;
use super::{Arena, Context, Gpu, Launch, Plan, Strategy, ranks, rows, team, topk};
use crate::cuda::kernels;
use crate::cuda::params::common::Input;
use crate::cuda::params::segment::*;
use crate::cuda::params::select::Targets;
use crate::problem::{DType, Dim, Rows, Segments, Select, Selection, Target, TopK};
use bytemuck::Zeroable;
use half::{bf16, f16};

pub const STRATEGIES: &[Strategy<Segments>] =
    &[Strategy { name: "classes", preferred: |_, _| true, plan: classes }];

const LONGEST_SHORT: u64 = 32 * SHORT_RUN as u64;
/// A short row's lanes look for one index at a time. With more than so many, a warp's histogram soon wins.
const FEW_INDICES: u64 = 8;
const LONGEST_SHORT_WITH_MANY_INDICES: u64 = 64;
/// The rows of a short kernel's batch, unless they are too few to fill the GPU.
const BATCH_ROWS: u64 = 3072;
/// A medium row is sorted for more targets than this. Each takes its own reads otherwise.
const MOST_SEARCHED_TARGETS: u64 = 16;
/// Up to this k, one read of a medium row will do, since few of a warp's lanes hold two winners.
const MOST_BEST: u64 = 16;
/// For each SM. Several waves of blocks even out the rows' lengths.
const BEST_BLOCKS: u64 = 12;
const COUNTING_BLOCKS: u64 = 24;
/// A counted row's list may get so many ties beyond its winners.
const SPARE_CANDIDATES: u64 = 64;
/// Every card has the shared memory for so many threads of the kernel that holds medium rows.
const FEWEST_HOLDING_THREADS: u64 = 128;
/// Its static shared memory, and what the driver keeps for a block.
const HOLDING_STATIC_BYTES: u64 = 6 << 10;
/// A shorter part does not repay its trips to the team's memory.
const PART_BYTES: u64 = 128 << 10;
/// With more rows, their lists and counts outgrow what the bound leaves beside the winners that wait to be sorted.
const MOST_ROWS_BESIDE_ENTRIES: u64 = 1 << 15;
/// The threads of each kernel that an SM's registers hold.
const SM_THREADS: u64 = 1024;

pub fn workspace_size(problem: &Segments, forced: Option<&str>) -> u64 {
    super::strategy::workspace_size(STRATEGIES, problem, forced, |_| true)
}

/// A row for each of so many segments and each feature. It spans the whole first axis.
fn rows_of(features: &Rows, segments: u64) -> Rows {
    let kept = [Dim { extent: segments, stride: 0 }].into_iter().chain(features.kept.iter().copied());
    Rows { kept: kept.collect(), ..*features }
}

/// The bits of a value that comes last.
fn worst(dtype: DType, ascending: bool, by_magnitude: bool) -> u64 {
    let sign = 1 << (8 * dtype.size() - 1);
    match (dtype, ascending) {
        (DType::U8 | DType::U16 | DType::U32 | DType::U64, true) => u64::MAX,
        (DType::U8 | DType::U16 | DType::U32 | DType::U64, false) => 0,
        (_, false) if by_magnitude => 0,
        (_, true) if by_magnitude && !dtype.is_float() => sign,
        // A NaN, or the greatest integer.
        (_, true) => sign - 1,
        (DType::F16, false) => f16::NEG_INFINITY.to_bits().into(),
        (DType::BF16, false) => bf16::NEG_INFINITY.to_bits().into(),
        (DType::F32, false) => f32::NEG_INFINITY.to_bits().into(),
        (DType::F64, false) => f64::NEG_INFINITY.to_bits(),
        (_, false) => sign,
    }
}

fn classes(problem: &Segments, cx: &Context, plan: &mut Plan) -> Option<()> {
    match &problem.selection {
        Selection::TopK(topk) => top_k(problem, topk, cx.gpu, plan),
        Selection::Select(select) => ranks(problem, select, cx.gpu, plan),
    }
    Some(())
}

fn ranks(problem: &Segments, select: &Select, gpu: &Gpu, plan: &mut Plan) {
    let count = select.target.count();
    let room = match &select.target {
        Target::Quantiles(quantiles) => ranks::room_for_q(quantiles, &mut plan.arena),
        _ => 0,
    };
    let searches = count.saturating_mul(2).min(MOST_SEARCHES.into());
    let mut p = lay_out(problem, count, searches, &mut plan.arena);
    let rows = rows_of(&select.rows, problem.count);
    p.input = rows::input(&rows, rows::ascending(rows.dtype, false));
    (p.fill, p.worst) = (problem.fill, worst(rows.dtype, true, false));
    if select.indices == 0 {
        p.longest_short = LONGEST_SHORT as u32;
    }
    let launch_batch = |targets: Targets| {
        let mut p = p;
        p.targets = [targets, Targets { single_precision: 0, ..targets }];
        launches(p, rows.dtype, gpu)
    };
    plan.add(|| ranks::in_batches(select, u64::MAX, room, launch_batch));
}

fn top_k(problem: &Segments, whole: &TopK, gpu: &Gpu, plan: &mut Plan) {
    let (dtype, features, k) = (whole.rows.dtype, problem.features(), whole.k);
    let may_be_long = whole.rows.n() > FEWEST_HOLDING_THREADS * Run::long(dtype).keys;
    let sorts_later = whole.sorted && k > MOST_COLLECTED_WINNERS.into() && may_be_long;
    let in_halves = sorts_later && problem.count * features > MOST_ROWS_BESIDE_ENTRIES;
    let at_a_time = problem.count.div_ceil(if in_halves { 2 } else { 1 });
    let common = lay_out(problem, k, 1, &mut plan.arena);
    let entry_counts = if sorts_later { plan.arena.take(8 * at_a_time * features) } else { 0 };
    let of_segments = |first: u64| {
        let skip = |output: usize, size: u64| {
            if output == 0 { 0 } else { output + (first * features * k * size) as usize }
        };
        TopK {
            rows: rows_of(&whole.rows, at_a_time.min(problem.count - first)),
            values: skip(whole.values, dtype.size()),
            indices: skip(whole.indices, whole.index_dtype.size()),
            lengths: entry_counts as usize,
            length_dtype: DType::I64,
            ..whole.clone()
        }
    };
    let sort = sorts_later.then(|| Sort::new(&of_segments(0), &mut plan.arena));
    let launch_from = |first: u64| {
        let part = of_segments(first);
        let (input, results) = (topk::input(&part), topk::results(&part));
        let mut p = common;
        (p.input, p.results) = (Input { lengths: 0, ..input }, results);
        p.padded_pieces = (k * features).div_ceil(PADDED_PIECE.into()).into();
        p.entries = sort.as_ref().map_or(Zeroable::zeroed(), Sort::unsorted);
        (p.entry_counts, p.worst) = (entry_counts, worst(dtype, whole.smallest, whole.by_magnitude));
        p.offsets += first * problem.offset_dtype.size();
        p.segments = input.rows / features;
        let mut all = launches(p, dtype, gpu);
        all.extend(sort.iter().flat_map(|sort| sort.launches(&part, gpu, input, results)));
        all
    };
    for first in (0..problem.count).step_by(at_a_time as usize) {
        plan.add(|| launch_from(first));
    }
}

/// The part of the parameters that says where things are. It is the same for every card. A row has `each` results.
fn lay_out(problem: &Segments, each: u64, searches: u64, arena: &mut Arena) -> SegmentParams {
    let (n, dtype, features) = (problem.rows().n(), problem.rows().dtype, problem.features());
    let longest_short = if each > FEW_INDICES { LONGEST_SHORT_WITH_MANY_INDICES } else { LONGEST_SHORT };
    let team_bytes =
        8 * u64::from(LONG_BINS) + u64::from(SEARCH_HEADER_BYTES) + searches * u64::from(SEARCH_BYTES);
    // The teams and the lists together take at most an eighth of the input. The lists of bytes take half of that.
    let least_team_input = team_bytes * if dtype.size() == 1 { 24 } else { 12 };
    let part = PART_BYTES.max(least_team_input / 2).next_power_of_two() / dtype.size();
    let mut p = SegmentParams {
        offsets: problem.offsets as u64,
        wide_offsets: (problem.offset_dtype == DType::I64).into(),
        segments: problem.count,
        features: features.into(),
        longest_short: longest_short as u32,
        longest_lone: 2 * part - 1,
        log_part: part.ilog2(),
        team_bytes: team_bytes as u32,
        ..Zeroable::zeroed()
    };
    if n <= longest_short {
        return p;
    }
    let run = Run::long(dtype).keys;
    for (class, list) in p.lists.iter_mut().enumerate() {
        let longer_than = match class {
            0 => longest_short,
            CLASS_LONE => FEWEST_HOLDING_THREADS * run,
            CLASS_TEAM => p.longest_lone,
            _ => (16 * run) << class,
        };
        *list = list_of::<ListedSegment>(problem.count.min(n / (longer_than + 1)), arena);
    }
    let teams = p.lists[CLASS_TEAM].capacity;
    p.parts = list_of::<ListedPart>((n / part).min(teams * u64::from(MOST_PARTS)), arena);
    p.counters = arena.take(counter_bytes(&p));
    p.team_memory = arena.take(teams * features * team_bytes);
    p
}

fn list_of<Entry>(capacity: u64, arena: &mut Arena) -> SegmentList {
    SegmentList { address: arena.take(capacity * size_of::<Entry>() as u64), capacity }
}

fn counter_bytes(p: &SegmentParams) -> u64 {
    let team_rows = p.lists[CLASS_TEAM].capacity * p.features.value;
    size_of::<SegmentCounters>() as u64 + team_rows * size_of::<TeamProgress>() as u64
}

fn launches(mut p: SegmentParams, dtype: DType, gpu: &Gpu) -> Vec<Launch> {
    let (n, sms, width) = (p.input.n, u64::from(gpu.sms), rows::width(dtype));
    let short_blocks = cut_into_batches(&mut p, sms);
    let medium = medium(&mut p, dtype, gpu);
    let short = Launch::new(kernels::SEGMENT_SHORT.variant(&[width]), short_blocks, SHORT_THREADS, &p);
    if n <= p.longest_short.into() {
        return vec![short];
    }
    let mut all = vec![team::clear(p.counters, counter_bytes(&p), 1, counter_bytes(&p)), short, medium];
    if n > p.longest_medium.into() {
        let most_tasks = n / u64::from(p.longest_medium).min(1 << p.log_part) * p.features.value;
        let blocks = most_tasks.min(SM_THREADS / u64::from(LONG_THREADS) * sms);
        all.push(Launch::new(kernels::SEGMENT_LONG.variant(&[width]), blocks, LONG_THREADS, &p));
    }
    all
}

/// The launch for the medium classes. It decides how far they reach.
fn medium(p: &mut SegmentParams, dtype: DType, gpu: &Gpu) -> Launch {
    let (k, width, sms) = (p.results.k, rows::width(dtype), u64::from(gpu.sms));
    let most_rows = p.lists[0].capacity * p.features.value;
    let most_counted = u64::from(COUNTED_LIST_BYTES) / (2 * dtype.size().max(4)) - SPARE_CANDIDATES;
    if k <= most_counted && u64::from(p.targets[0].count) <= MOST_SEARCHED_TARGETS {
        let (module, variant, sm_blocks) = match k {
            0 => (&kernels::SEGMENT_COUNTED, "ranks_", COUNTING_BLOCKS),
            1..=MOST_BEST => (&kernels::SEGMENT_BEST, "", BEST_BLOCKS),
            _ => (&kernels::SEGMENT_COUNTED, "winners_", COUNTING_BLOCKS),
        };
        p.longest_medium = p.longest_lone.min(u16::MAX.into()) as u32;
        let blocks = most_rows.min(sm_blocks * sms);
        return Launch::new(module.variant(&[variant, width]), blocks, STREAMED_THREADS, p);
    }
    let run = Run::long(dtype);
    let most_held = u64::from(MOST_HOLDING_THREADS) * run.keys;
    let most_chosen = if k == 0 { most_held } else { k.min(most_held).next_multiple_of(4) };
    let (threads, shared_bytes) = holding_block(&run, most_chosen, gpu);
    (p.most_chosen, p.longest_medium) = (most_chosen as u32, (threads * run.keys) as u32);
    let resident =
        (SM_THREADS / threads).min(u64::from(gpu.shared_bytes) / (shared_bytes + HOLDING_STATIC_BYTES));
    Launch::new(kernels::SEGMENT_HELD.variant(&[width]), most_rows.min(resident * sms), threads as u32, p)
        .shared(shared_bytes as u32)
}

/// The holding kernel's threads, and the shared memory that its groups take in any class.
fn holding_block(run: &Run, most_chosen: u64, gpu: &Gpu) -> (u64, u64) {
    let group_bytes = |threads: u64| {
        threads * run.packets * 16 + run.histogram_bytes(threads) + 4 * most_chosen.min(threads * run.keys)
    };
    let block = |threads: u64| (threads, threads / 32 * group_bytes(32));
    let mut threads = u64::from(MOST_HOLDING_THREADS);
    while threads > FEWEST_HOLDING_THREADS
        && block(threads).1 + HOLDING_STATIC_BYTES > u64::from(gpu.shared_bytes) / 2
    {
        threads /= 2;
    }
    block(threads)
}

/// Returns the short kernel's blocks.
fn cut_into_batches(p: &mut SegmentParams, sms: u64) -> u64 {
    let features = p.features.value;
    let batch_features = features.min(BATCH_FEATURES.into());
    let feature_batches = features.div_ceil(batch_features);
    let target_batches = u64::from(p.targets[0].count.div_ceil(BATCH_TARGETS).max(1));
    let wave = SM_THREADS / u64::from(SHORT_THREADS) * sms;
    let to_fill = p.segments.saturating_mul(feature_batches * target_batches).div_ceil(wave);
    let batch_segments = (BATCH_ROWS / batch_features).min(to_fill).min(BATCH_SEGMENTS.into());
    (p.feature_batches, p.target_batches) = (feature_batches.into(), target_batches.into());
    (p.batch_features, p.batch_segments) = (batch_features.into(), batch_segments as u32);
    p.batches = p.segments.div_ceil(batch_segments) * feature_batches * target_batches;
    let padded =
        if p.results.k > MOST_PADDED_BY_LANES.into() { p.segments * p.padded_pieces.value } else { 0 };
    p.batches.max(padded.div_ceil((SHORT_THREADS / 32).into()).min(wave))
}
