//! Faulting in a large output at once.
//!
//! A framework's fresh output has no pages yet, and one fault for each costs several times the arithmetic.
//! Asking for many at once saves about a third of that, and leaves the memory as the writes alone would.

use super::Cpu;
use crate::error::Result;
use std::ops::Range;

/// Below this, allocators mostly reuse memory, and asking is not worth a system call.
const FEWEST_BYTES: usize = 1 << 20;
/// A multiple of every page size.
const UNIT: usize = 64 << 10;

/// Gives pages to a range of addresses that is about to be written, if it seems to have none.
pub fn populate(cpu: Cpu, bytes: Range<usize>) -> Result<()> {
    let (start, end) = (bytes.start.next_multiple_of(UNIT), bytes.end / UNIT * UNIT);
    if bytes.len() < FEWEST_BYTES || !is_absent(end - UNIT) {
        return Ok(());
    }
    cpu.each(cpu.split(end - start, UNIT), &mut (), |(), part| {
        // SAFETY: it changes no contents. If it fails, as before Linux 5.14, the writes fault the pages in.
        unsafe { libc::madvise(pointer(start + part.start), part.len(), libc::MADV_POPULATE_WRITE) };
        Ok(())
    })
}

fn is_absent(page: usize) -> bool {
    let mut resident = 0;
    // SAFETY: it writes one byte, for the one page that is asked about.
    unsafe { libc::mincore(pointer(page), 1, &mut resident) == 0 && resident & 1 == 0 }
}

fn pointer(address: usize) -> *mut libc::c_void {
    std::ptr::with_exposed_provenance_mut(address)
}
