//! The forms in which kernels are embedded, and the cards that run each. build.rs includes this file too.

use std::fmt;

/// Machine code, as `sm_86`, or PTX, as `compute_90`, which the driver compiles.
#[derive(Clone, Copy, Debug, Hash, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub is_machine_code: bool,
    /// The compute capability, as in sm_90.
    pub capability: u32,
}

impl Target {
    /// Machine code runs on the later cards of its own major version, and PTX on all later cards.
    pub fn runs_on(self, capability: u32) -> bool {
        let is_same_major = self.capability / 10 == capability / 10;
        self.capability <= capability && (is_same_major || !self.is_machine_code)
    }
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        let prefix = if self.is_machine_code { "sm" } else { "compute" };
        write!(formatter, "{prefix}_{}", self.capability)
    }
}
