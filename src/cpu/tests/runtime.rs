//! Threads, forks and failed allocations.

use super::*;
use crate::cpu::threads;
use crate::error::Kind;
use crate::problem::{Interpolation, NanRule, Problem, Quantiles, Rows, Select, Shape, Target};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

fn pair() -> Cpu {
    Cpu { level: Level::new(), threads: 2, tuning: &TUNING }
}

/// Runs two tasks that wait for each other, and then `on_helper` in the one that the caller did not take.
fn meet(on_helper: impl Fn() -> crate::error::Result<()> + Sync) -> crate::error::Result<()> {
    let (arrived, start, caller) = (AtomicUsize::new(0), Instant::now(), std::thread::current().id());
    pair().each(0..2, &mut (), |(), _| {
        arrived.fetch_add(1, Ordering::SeqCst);
        while arrived.load(Ordering::SeqCst) < 2 {
            require!(start.elapsed() < Duration::from_secs(60), "no helper came");
            std::thread::yield_now();
        }
        if std::thread::current().id() == caller { Ok(()) } else { on_helper() }
    })
}

#[test]
fn a_forked_child_gets_its_own_threads() {
    meet(|| Ok(())).unwrap();
    let mut status = -1;
    // SAFETY: the child only runs the code under test, and leaves without unwinding.
    unsafe {
        let child = libc::fork();
        if child == 0 {
            libc::_exit(i32::from(meet(|| Ok(())).is_err()));
        }
        assert_eq!(libc::waitpid(child, &mut status, 0), child);
    }
    assert_eq!(status, 0);
}

#[test]
fn every_task_is_done_once_whatever_a_team_does() {
    let teams: [threads::Team; 3] =
        [|_, _| {}, |_, work| work(1), |threads, work| (0..threads).for_each(work)];
    for (team, tasks) in teams.into_iter().flat_map(|team| [2, 7, 100].map(|tasks| (team, tasks))) {
        let mut done = vec![0; tasks];
        let count = |(): &mut (), done: &mut i32| {
            *done += 1;
            Ok(())
        };
        threads::with_team(team, || Cpu { threads: 3, ..pair() }.each(done.iter_mut(), &mut (), count))
            .unwrap();
        assert_eq!(done, vec![1; tasks]);
    }
}

#[test]
fn a_helpers_failure_reaches_the_caller() {
    assert_eq!(meet(|| Err(error!(OutOfMemory, "none left"))).unwrap_err().kind, Kind::OutOfMemory);
    assert_eq!(meet(|| panic!("a bug")).unwrap_err().kind, Kind::Internal);
    meet(|| Ok(())).unwrap();
}

#[test]
fn small_inputs_stay_on_the_calling_thread() {
    let caller = std::thread::current().id();
    let stays = |(): &mut (), _| {
        require!(std::thread::current().id() == caller, "it moved");
        Ok(())
    };
    assert_eq!(pair().sized(100_000).threads, 1);
    assert_eq!(pair().sized(1_000_000).threads, 2);
    pair().sized(100_000).each(0..1000, &mut (), stays).unwrap();
}

#[test]
fn a_failed_allocation_is_a_status() {
    // So many quantiles need a copy of the row, which is one element seen 2^48 times.
    let (mut input, mut values) = (Buffer::new(DType::F64, 1), Buffer::new(DType::F64, 20));
    let rows = Rows::new(DType::F64, &Shape::new(&[1 << 48]).unwrap(), &[0; MAX_DIMS], 1);
    let problem = Select {
        values_f64: false,
        rows: Rows { address: input.address(), ..rows },
        target: Target::Quantiles(Quantiles {
            count: 20,
            host: (0..20).map(|i| f64::from(i) / 20.0).collect(),
            device: 0,
            dtype: DType::F64,
            single_precision: false,
            interpolation: Interpolation::Linear,
            on_host: true,
            gives_elements: false,
            neighbours: None,
            weights: None,
        }),
        nan: NanRule::Spreads,
        values: values.address(),
        indices: 0,
        index_dtype: DType::I64,
    };
    // SAFETY: both buffers outlive the call.
    let error = unsafe { crate::cpu::run(&Problem::Select(problem), 0) }.unwrap_err();
    assert_eq!(error.kind, Kind::OutOfMemory, "{}", error.message);
    assert_eq!(values, Buffer::new(DType::F64, 20));
}
