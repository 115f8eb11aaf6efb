//! The embedded kernels. `kernels/<group>/<name>.cu` is the module `<group>_<name>`, and holds one kernel
//! `<module>_<variant>` for each of its variants.

use std::ffi::CStr;

const fn c_string(terminated: &'static str) -> &'static CStr {
    match CStr::from_bytes_with_nul(terminated.as_bytes()) {
        Ok(text) => text,
        Err(_) => panic!("not a C string"),
    }
}

pub const TARGETS: &CStr = c_string(concat!(env!("FERROSTAT_TARGETS"), "\0"));

/// The driver reads a fatbin's header as aligned words.
#[repr(C, align(16))]
struct Aligned<Bytes: ?Sized>(Bytes);

pub struct Module {
    name: &'static CStr,
    fatbin: &'static Aligned<[u8]>,
    /// Each variant, and its kernel's name.
    variants: &'static [(&'static str, &'static CStr)],
}

macro_rules! modules {
    ($($constant:ident = $name:literal [$($variant:literal)*];)*) => {
        $(pub static $constant: Module = Module {
            name: c_string(concat!($name, "\0")),
            fatbin: &Aligned(*include_bytes!(concat!(env!("FERROSTAT_KERNEL_DIR"), "/", $name, ".fatbin"))),
            variants: &[$(($variant, c_string(concat!($name, "_", $variant, "\0")))),*],
        };)*
        static MODULES: &[&Module] = &[$(&$constant),*];
    };
}

modules! {}

#[derive(Clone, Copy)]
pub struct Kernel {
    module: &'static Module,
    name: &'static CStr,
}

impl Module {
    pub fn variant(&'static self, variant: &str) -> Kernel {
        let found = self.variants.iter().find(|(known, _)| *known == variant);
        Kernel { module: self, name: found.unwrap_or_else(|| panic!("{:?} has no {variant}", self.name)).1 }
    }
}

impl Kernel {
    pub fn name(self) -> &'static CStr {
        self.name
    }

    pub fn module_name(self) -> &'static CStr {
        self.module.name
    }

    pub fn fatbin(self) -> &'static [u8] {
        &self.module.fatbin.0
    }
}

pub fn all() -> impl Iterator<Item = Kernel> {
    MODULES.iter().flat_map(|&module| module.variants.iter().map(move |&(_, name)| Kernel { module, name }))
}
