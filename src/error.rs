//! Why a call failed.

/// What the caller can do about a failure. Each kind is one status of the C ABI.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Invalid,
    Unsupported,
    Workspace,
    NoDriver,
    NoKernel,
    Cuda,
    OutOfMemory,
    Internal,
}

#[derive(Clone, Debug)]
pub struct Error {
    pub kind: Kind,
    /// Names the argument, its value and the remedy.
    pub message: String,
}

pub type Result<T> = std::result::Result<T, Error>;

/// Builds an [`Error`]: `error!(Invalid, "k is {k}")`.
macro_rules! error {
    ($kind:ident, $($message:tt)+) => {
        $crate::error::Error { kind: $crate::error::Kind::$kind, message: format!($($message)+) }
    };
}

/// Returns an invalid-argument error unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err(error!(Invalid, $($message)+));
        }
    }};
}
