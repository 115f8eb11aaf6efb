//! Sharing work between the calling thread and a pool, or a framework's own threads.
//!
//! The caller always works, and never waits for one of the pool's helpers to start. So a call finishes when the
//! pool is busy with another call, and when no thread can be created.

use super::{Cpu, scratch};
use crate::error::Result;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
use std::cell::Cell;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, PoisonError, RwLock};
use std::time::{Duration, Instant};

/// Enough that a slow thread holds the others up for an eighth of the call at most.
const TASKS_PER_THREAD: usize = 8;
/// How long the caller polls for the helpers' last tasks. Being woken from sleep takes about as long.
const PATIENCE: Duration = Duration::from_micros(100);

// Atomics and not locks, since a fork may come while another thread holds a lock.
static POOL: AtomicPtr<ThreadPool> = AtomicPtr::new(std::ptr::null_mut());
static CORES: AtomicUsize = AtomicUsize::new(0);
static WATCHING_FORKS: AtomicBool = AtomicBool::new(false);
static IS_FORKED: AtomicBool = AtomicBool::new(false);

/// Runs some work on up to so many of a framework's threads, each with its number, and waits for them.
pub type Team = fn(usize, &(dyn Fn(usize) + Sync));

thread_local! {
    static TEAM: Cell<Option<Team>> = const { Cell::new(None) };
}

/// Has `call` work on a team. A framework's threads spin between its operations, on the cores that the pool needs.
/// A forked child keeps to its pool, since GNU OpenMP would wait for ever for the parent's threads.
pub fn with_team<R>(team: Team, call: impl FnOnce() -> R) -> R {
    let outer = TEAM.replace((watch_forks() && !IS_FORKED.load(Ordering::Relaxed)).then_some(team));
    let result = call();
    TEAM.set(outer);
    result
}

pub fn has_team() -> bool {
    TEAM.get().is_some()
}

impl Cpu {
    /// With no more threads than this many elements are worth.
    pub(super) fn sized(self, elements: usize) -> Self {
        Self { threads: self.threads.min(elements / self.tuning.grain).max(1), ..self }
    }

    pub(super) fn alone(self) -> Self {
        Self { threads: 1, ..self }
    }

    /// How many tasks keep the threads evenly busy.
    pub(super) fn tasks(self) -> usize {
        if self.threads == 1 { 1 } else { self.threads * TASKS_PER_THREAD }
    }

    /// Cuts `0..len` into tasks that start at multiples of `unit`.
    pub(super) fn split(self, len: usize, unit: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
        pieces(0..len, len.div_ceil(self.tasks()).max(1).next_multiple_of(unit))
    }

    /// Does every task, or stops at an error. Each helper and each of a team has its own scratch.
    pub(super) fn each<T: Send, W: Default>(
        self,
        mut tasks: impl ExactSizeIterator<Item = T>,
        scratch: &mut W,
        work: impl Fn(&mut W, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = self.threads.min(tasks.len());
        if threads <= 1 {
            return tasks.try_for_each(|task| work(scratch, task));
        }
        let slots = scratch::collect(tasks.map(|task| Mutex::new(Some(task))))?;
        let shares = Shares::new(slots.len(), threads);
        let drain = |scratch: &mut W, mut share| {
            while let Some(task) = shares.next(&mut share).and_then(|i| slots[i].lock().ok()?.take()) {
                work(scratch, task)?;
            }
            Ok(())
        };
        together(threads - 1, &mut || drain(scratch, [0; 2]), &|own| drain(&mut W::default(), [own; 2]))
    }
}

/// Each thread has a run of tasks, as in a framework's loops, whose data is then still in that core's cache.
struct Shares(Vec<Mutex<Range<usize>>>);

impl Shares {
    fn new(tasks: usize, threads: usize) -> Self {
        Self((0..threads).map(|i| Mutex::new(i * tasks / threads..(i + 1) * tasks / threads)).collect())
    }

    /// A task from the front of a thread's own share, or else from the back of the next that has one.
    fn next(&self, [own, current]: &mut [usize; 2]) -> Option<usize> {
        while *current < *own + self.0.len() {
            let mut share = self.0[*current % self.0.len()].lock().ok()?;
            if let Some(task) = if current == own { share.next() } else { share.next_back() } {
                return Some(task);
            }
            *current += 1;
        }
        None
    }
}

/// Cuts a range into pieces of `step`, of which the last may be shorter.
pub fn pieces(range: Range<usize>, step: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Send {
    let end = range.end;
    range.step_by(step).map(move |start| start..end.min(start + step))
}

/// The cores that this process may use.
pub fn cores() -> usize {
    let mut cores = CORES.load(Ordering::Relaxed);
    if cores == 0 {
        cores = std::thread::available_parallelism().map_or(1, usize::from);
        CORES.store(cores, Ordering::Relaxed);
    }
    cores
}

/// It gets its thread's number.
type Help<'a> = &'a (dyn Fn(usize) -> Result<()> + Sync);

struct Job {
    /// Helpers hold the read lock while they work. Those that come late find nothing.
    help: RwLock<Option<Help<'static>>>,
    outcome: Mutex<Result<()>>,
}

/// Runs `lead` here, and `help` on each of up to `helpers` threads that start before `lead` returns. A team, which
/// includes this thread, runs `help` first.
fn together(helpers: usize, lead: &mut dyn FnMut() -> Result<()>, help: Help) -> Result<()> {
    // SAFETY: the reference is only used under the read lock, and `closing` takes it away under the write lock
    // before this function returns or unwinds.
    let help = unsafe { std::mem::transmute::<Help, Help<'static>>(help) };
    let job = Arc::new(Job { help: RwLock::new(Some(help)), outcome: Mutex::new(Ok(())) });
    let closing = Closing(&job);
    if let Some(team) = TEAM.get() {
        team(helpers + 1, &|number| job.join(number));
    } else if let Some(pool) = pool(helpers) {
        for number in 1..=helpers {
            let job = Arc::clone(&job);
            pool.spawn(move || job.join(number));
        }
    }
    lead()?;
    drop(closing);
    job.outcome.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

impl Job {
    fn join(&self, number: usize) {
        let Ok(open) = self.help.try_read() else { return };
        let Some(help) = *open else { return };
        let outcome = catch_unwind(AssertUnwindSafe(|| help(number)))
            .unwrap_or_else(|_| Err(error!(Internal, "a CPU worker thread panicked; please report this")));
        if outcome.is_err() {
            *self.outcome.lock().unwrap_or_else(PoisonError::into_inner) = outcome;
        }
    }
}

struct Closing<'a>(&'a Job);

impl Drop for Closing<'_> {
    fn drop(&mut self) {
        let start = Instant::now();
        while self.0.help.try_write().is_err() && start.elapsed() < PATIENCE {
            std::thread::yield_now();
        }
        *self.0.help.write().unwrap_or_else(PoisonError::into_inner) = None;
    }
}

/// A pool of at least `helpers` threads, if they can be had. Another call may still use an outgrown pool, so
/// it stays, asleep. Each is twice the last, which bounds that waste.
fn pool(helpers: usize) -> Option<&'static ThreadPool> {
    let old = POOL.load(Ordering::Acquire);
    // SAFETY: a published pool is never freed.
    let current = unsafe { old.as_ref() };
    if current.is_some_and(|pool| pool.current_num_threads() >= helpers) || !watch_forks() {
        return current;
    }
    let size = helpers.next_power_of_two().min(cores() - 1).max(helpers);
    let builder = ThreadPoolBuilder::new().num_threads(size).thread_name(|i| format!("ferrostat-{i}"));
    let Ok(built) = builder.build() else { return current };
    let new = Box::into_raw(Box::new(built));
    // SAFETY: `new` is freed only if it was not published, and a published pool is never freed.
    unsafe {
        match POOL.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire) {
            Ok(_) => new.as_ref(),
            Err(winner) => {
                drop(Box::from_raw(new));
                winner.as_ref()
            }
        }
    }
}

/// Makes a forked child, which has none of the pool's threads, start its own.
fn watch_forks() -> bool {
    extern "C" fn forget() {
        POOL.store(std::ptr::null_mut(), Ordering::Relaxed);
        CORES.store(0, Ordering::Relaxed);
        IS_FORKED.store(true, Ordering::Relaxed);
    }
    if WATCHING_FORKS.load(Ordering::Acquire) {
        return true;
    }
    // SAFETY: the handler only stores to atomics, which a child may do. Registering it twice is harmless.
    let watching = unsafe { libc::pthread_atfork(None, None, Some(forget)) } == 0;
    IS_FORKED.fetch_or(started_with_exec() != Some(true), Ordering::Relaxed);
    WATCHING_FORKS.fetch_or(watching, Ordering::Release);
    watching
}

/// A child may load the library only after the fork, which no handler then saw.
fn started_with_exec() -> Option<bool> {
    const PF_FORKNOEXEC: u32 = 0x40;
    let status = std::fs::read_to_string("/proc/self/stat").ok()?;
    let flags: u32 = status.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok()?;
    // gVisor reports no flags at all.
    (flags != 0).then_some(flags & PF_FORKNOEXEC == 0)
}
