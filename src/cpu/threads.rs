//! Sharing work between the calling thread and a pool.
//!
//! The caller always works, and never waits for a helper to start. So a call finishes when the pool is busy
//! with another call, and when no thread can be created.

use super::Cpu;
use crate::error::Result;
use rayon_core::{ThreadPool, ThreadPoolBuilder};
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

    /// Does every task, or stops at an error. The caller works with `scratch`, and each helper with its own.
    pub(super) fn each<T, W: Default>(
        self,
        mut tasks: impl ExactSizeIterator<Item = T> + Send,
        scratch: &mut W,
        work: impl Fn(&mut W, T) -> Result<()> + Sync,
    ) -> Result<()> {
        let threads = self.threads.min(tasks.len());
        if threads <= 1 {
            return tasks.try_for_each(|task| work(scratch, task));
        }
        let queue = Mutex::new(tasks);
        let next = || queue.lock().ok()?.next();
        let drain = |scratch: &mut W| std::iter::from_fn(next).try_for_each(|task| work(scratch, task));
        together(threads - 1, &mut || drain(scratch), &|| drain(&mut W::default()))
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

type Help<'a> = &'a (dyn Fn() -> Result<()> + Sync);

struct Job {
    /// Helpers hold the read lock while they work. Those that come late find nothing.
    help: RwLock<Option<Help<'static>>>,
    outcome: Mutex<Result<()>>,
}

/// Runs `lead` here, and `help` on each of up to `helpers` threads that start before `lead` returns.
fn together(helpers: usize, lead: &mut dyn FnMut() -> Result<()>, help: Help) -> Result<()> {
    let Some(pool) = pool(helpers) else { return lead() };
    // SAFETY: the reference is only used under the read lock, and `closing` takes it away under the write lock
    // before this function returns or unwinds.
    let help = unsafe { std::mem::transmute::<Help, Help<'static>>(help) };
    let job = Arc::new(Job { help: RwLock::new(Some(help)), outcome: Mutex::new(Ok(())) });
    let closing = Closing(&job);
    for _ in 0..helpers {
        let job = Arc::clone(&job);
        pool.spawn(move || job.join());
    }
    lead()?;
    drop(closing);
    job.outcome.lock().unwrap_or_else(PoisonError::into_inner).clone()
}

impl Job {
    fn join(&self) {
        let Ok(open) = self.help.try_read() else { return };
        let Some(help) = *open else { return };
        let outcome = catch_unwind(AssertUnwindSafe(help))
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
    }
    // SAFETY: the handler only stores to atomics, which a child may do. Registering it twice is harmless.
    let watching = WATCHING_FORKS.load(Ordering::Acquire)
        || unsafe { libc::pthread_atfork(None, None, Some(forget)) } == 0;
    WATCHING_FORKS.fetch_or(watching, Ordering::Release);
    watching
}
