//! One decision for each call. The workspace query and the launch both make it here, from an operation's table.

use super::tuning::{TUNING, Tuning};
use super::{Arena, Gpu, Launch};
use crate::error::Result;

/// One way to run an operation `P`.
pub struct Strategy<P> {
    pub name: &'static str,
    /// Whether it beats the table's later entries, by the numbers in [`Tuning`].
    pub preferred: fn(&P, &Context) -> bool,
    /// `None` if its kernels cannot serve the call. It makes no test of speed.
    pub plan: fn(&P, &Context, &mut Plan) -> Option<()>,
}

/// What a strategy may know, apart from the problem.
pub struct Context<'a> {
    pub gpu: &'a Gpu,
    pub tuning: &'static Tuning,
    /// The name of the only strategy that may run.
    forced: Option<&'a str>,
}

/// The workspace that a strategy takes, and its launches.
pub struct Plan {
    pub arena: Arena,
    /// A query wants none.
    launches: Option<Vec<Launch>>,
}

impl Plan {
    /// Appends launches, which are made only if the call is to run.
    pub fn add<Launches: IntoIterator<Item = Launch>>(&mut self, make: impl FnOnce() -> Launches) {
        if let Some(launches) = &mut self.launches {
            launches.extend(make());
        }
    }
}

/// The caller's workspace, as far as the query asked for it.
#[derive(Clone, Copy)]
pub struct Workspace {
    pub address: usize,
    pub bytes: u64,
}

/// More SMs than any card has, so that whatever can spread over a real card does here.
const LARGEST: Gpu =
    Gpu { sms: 255, shared_bytes: 227 << 10, knows_sms: true, clusters: true, ..Gpu::PORTABLE };
/// With the portable plan, they take every way that a real card does.
const REFERENCE_CARDS: [Gpu; 4] = [
    LARGEST,
    Gpu { knows_sms: false, ..LARGEST },
    Gpu { shared_bytes: 99 << 10, clusters: false, ..LARGEST },
    Gpu { shared_bytes: 64 << 10, clusters: false, ..LARGEST },
];

fn decide<P>(
    table: &[Strategy<P>],
    problem: &P,
    cx: &Context,
    room: Workspace,
    launches: bool,
) -> Option<Plan> {
    let build = |strategy: &Strategy<P>| {
        let mut plan = Plan { arena: Arena::at(room.address as u64), launches: launches.then(Vec::new) };
        (strategy.plan)(problem, cx, &mut plan)?;
        (plan.arena.bytes() <= room.bytes).then_some(plan)
    };
    if let Some(name) = cx.forced {
        return table.iter().find(|strategy| strategy.name == name).and_then(build);
    }
    let preferred = table.iter().filter(|strategy| (strategy.preferred)(problem, cx));
    preferred.chain(table).find_map(build)
}

/// The most that the decision takes on a few reference cards. Any other card decides within that.
/// `suits_any_card` says of the portable plan's size that no card needs more, which spares the time to ask them.
pub fn workspace_size<P>(
    table: &[Strategy<P>],
    problem: &P,
    forced: Option<&str>,
    suits_any_card: impl Fn(u64) -> bool,
) -> u64 {
    let size = |gpu| {
        let (cx, room) =
            (Context { gpu, tuning: &TUNING, forced }, Workspace { address: 0, bytes: u64::MAX });
        decide(table, problem, &cx, room, false).map_or(0, |plan| plan.arena.bytes())
    };
    let portable = size(&Gpu::PORTABLE);
    if forced.is_none() && suits_any_card(portable) {
        return portable;
    }
    REFERENCE_CARDS.iter().map(size).fold(portable, u64::max)
}

/// The launches on this card, or the portable ones if none of the card's own plans fits the workspace.
pub fn launches<P>(
    table: &[Strategy<P>],
    problem: &P,
    gpu: &Gpu,
    forced: Option<&str>,
    workspace: Workspace,
) -> Result<Vec<Launch>> {
    let on =
        |gpu| decide(table, problem, &Context { gpu, tuning: &TUNING, forced }, workspace, true)?.launches;
    on(gpu).or_else(|| on(&Gpu::PORTABLE)).ok_or_else(|| match forced {
        Some(name) => {
            let names: Vec<_> = table.iter().map(|strategy| strategy.name).collect();
            error!(
                Unsupported,
                "FERROSTAT_STRATEGY is {name}, which cannot serve this call; unset it. The operation's strategies are: {}",
                names.join(" ")
            )
        }
        None => error!(Internal, "no strategy serves this call; please report it"),
    })
}
