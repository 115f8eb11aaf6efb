//! What is known and loaded for each GPU.

use super::driver::{Driver, Function, Library, cuda_name};
use super::kernels::{self, Kernel, TARGETS};
use super::plan::Gpu;
use super::target::Target;
use crate::error::{Error, Kind, Result};
use cudarc::driver::sys::{CUdevice, CUdevice_attribute::*};
use once_cell::sync::OnceCell;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::sync::{Arc, Mutex, PoisonError, RwLock};

/// Graphs have had the edges that an early launch needs since CUDA 12.3.
const CAPTURES_EARLY_LAUNCHES: i32 = 12030;

/// Loading may compile PTX for seconds. Only calls that need the same image wait for that.
type Loading = Arc<OnceCell<Library>>;

static DEVICES: RwLock<Vec<&Device>> = RwLock::new(Vec::new());
/// By module and target. A library serves every device that runs its target.
static LIBRARIES: Mutex<BTreeMap<(&CStr, Target), Loading>> = Mutex::new(BTreeMap::new());

pub struct Device {
    pub ordinal: CUdevice,
    pub gpu: Gpu,
    /// The compute capability, as in sm_90.
    capability: u32,
    /// By the address of the kernel's name, which is quicker to compare than its text.
    functions: RwLock<BTreeMap<usize, Function>>,
}

impl Device {
    /// The current context's device.
    pub fn current(driver: &Driver) -> Result<&'static Self> {
        let ordinal = driver.current_device()?;
        let find =
            |devices: &[&'static Self]| devices.iter().copied().find(|device| device.ordinal == ordinal);
        if let Some(device) = find(&DEVICES.read().unwrap_or_else(PoisonError::into_inner)) {
            return Ok(device);
        }
        let ask = |attribute| driver.device_attribute(ordinal, attribute);
        let capability = ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)? * 10
            + ask(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?;
        let gpu = Gpu {
            sms: ask(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_bytes: ask(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN)?,
            l2_bytes: ask(CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE)?.into(),
            knows_sms: true,
            early_launch: capability >= 90 && driver.version >= CAPTURES_EARLY_LAUNCHES,
            clusters: capability >= 90,
            fast_doubles: matches!(capability, 80 | 90 | 100),
        };
        let mut devices = DEVICES.write().unwrap_or_else(PoisonError::into_inner);
        Ok(find(&devices).unwrap_or_else(|| {
            let device = Box::leak(Box::new(Self { ordinal, gpu, capability, functions: RwLock::default() }));
            devices.push(device);
            device
        }))
    }

    pub fn function(&self, driver: &Driver, kernel: Kernel) -> Result<Function> {
        let key = kernel.name().as_ptr().addr();
        if let Some(&function) = self.functions.read().unwrap_or_else(PoisonError::into_inner).get(&key) {
            return Ok(function);
        }
        let function = driver.despite_capture(|| self.load(driver, kernel))?;
        self.functions.write().unwrap_or_else(PoisonError::into_inner).insert(key, function);
        Ok(function)
    }

    /// Takes the best image that the driver accepts. A Tegra, for one, refuses other cards' machine code.
    fn load(&self, driver: &Driver, kernel: Kernel) -> Result<Function> {
        let only_ptx = ["CUDA_FORCE_PTX_JIT", "CUDA_FORCE_JIT"].into_iter().any(super::is_set);
        let mut failure = error!(NoKernel, "the library was built for the CPU only");
        for target in by_preference(kernels::targets().collect(), self.capability, only_ptx) {
            let function = library(driver, kernel, target).and_then(|library| {
                driver.function(library, kernel.name(), self.ordinal, self.gpu.shared_bytes)
            });
            failure = match function {
                Ok(function) => return Ok(function),
                Err(error) => error,
            };
            // A driver has many ways to fail on code that is not meant for it.
            let is_meant =
                target.runs_on(self.capability) && !is_later_major(kernels::cuda_version(), driver.version);
            if is_meant && failure.kind != Kind::NoKernel {
                return Err(failure);
            }
        }
        Err(self.explain(driver, &failure.message))
    }

    fn explain(&self, driver: &Driver, cause: &str) -> Error {
        let (sm, installed) = (self.capability, cuda_name(driver.version));
        let remedy =
            remedy(&kernels::targets().collect::<Vec<_>>(), sm, kernels::cuda_version(), driver.version);
        error!(
            NoKernel,
            "no kernel of this build ({TARGETS:?}) runs on sm_{sm} with a driver for {installed}: {cause}; {remedy}"
        )
    }
}

/// Machine code loads on every driver of its toolkit's major version, and on later ones.
fn is_later_major(toolkit: i32, driver: i32) -> bool {
    toolkit / 1000 > driver / 1000
}

/// PTX, unlike machine code, needs a driver as new as its toolkit.
fn remedy(targets: &[Target], capability: u32, toolkit: i32, driver: i32) -> String {
    let upgrade = format!("upgrade the driver to one for {}", cuda_name(toolkit));
    let rebuild = format!("rebuild with FERROSTAT_CUDA_ARCHS={capability}");
    let best = targets.iter().filter(|target| target.runs_on(capability)).max();
    let has_only_ptx = best.is_some_and(|target| !target.is_machine_code);
    if capability < 75 {
        "ferrostat needs sm_75 or later".into()
    } else if is_later_major(toolkit, driver) {
        format!(
            "{upgrade}, install a release wheel, or {rebuild} and CUDACXX set to the nvcc of CUDA 12.8 or 12.9"
        )
    } else if has_only_ptx && toolkit > driver {
        format!("{upgrade}, or {rebuild}")
    } else {
        rebuild
    }
}

/// The targets to try on a card, the best first. If none is meant for it, the driver still has the last word on one.
fn by_preference(all: Vec<Target>, capability: u32, only_ptx: bool) -> Vec<Target> {
    let suits = |target: &Target| target.runs_on(capability) && !(only_ptx && target.is_machine_code);
    let mut targets: Vec<Target> = all.iter().copied().filter(suits).collect();
    targets.sort_by(|a, b| b.cmp(a));
    if targets.is_empty() {
        targets.extend(all.first());
    }
    targets
}

fn library(driver: &Driver, kernel: Kernel, target: Target) -> Result<Library> {
    let key = (kernel.module_name(), target);
    let loading = LIBRARIES.lock().unwrap_or_else(PoisonError::into_inner).entry(key).or_default().clone();
    loading.get_or_try_init(|| driver.load_library(&kernel.image(target))).copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tried(capability: u32, only_ptx: bool) -> String {
        let machine_code =
            [75, 80, 86, 90, 100, 120].map(|capability| Target { is_machine_code: true, capability });
        let ptx = [80, 90].map(|capability| Target { is_machine_code: false, capability });
        let targets = by_preference([&machine_code[..], &ptx].concat(), capability, only_ptx);
        targets.iter().map(Target::to_string).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn a_card_tries_its_nearest_machine_code_and_then_ptx() {
        assert_eq!(tried(75, false), "sm_75");
        assert_eq!(tried(80, false), "sm_80 compute_80");
        assert_eq!(tried(89, false), "sm_86 sm_80 compute_80");
        assert_eq!(tried(103, false), "sm_100 compute_90 compute_80");
        assert_eq!(tried(110, false), "compute_90 compute_80");
        assert_eq!(tried(121, false), "sm_120 compute_90 compute_80");
        assert_eq!(tried(90, true), "compute_90 compute_80");
    }

    #[test]
    fn the_remedy_fits_the_driver() {
        let targets = [true, false].map(|is_machine_code| Target { is_machine_code, capability: 80 });
        assert!(remedy(&targets, 80, 13000, 12040).contains("CUDACXX"));
        assert_eq!(remedy(&targets, 86, 12090, 12040), "rebuild with FERROSTAT_CUDA_ARCHS=86");
        assert_eq!(
            remedy(&targets, 90, 12090, 12040),
            "upgrade the driver to one for CUDA 12.9, or rebuild with FERROSTAT_CUDA_ARCHS=90"
        );
        assert_eq!(remedy(&targets, 70, 12090, 12040), "ferrostat needs sm_75 or later");
    }

    #[test]
    fn every_image_unpacks_and_has_its_kernels() {
        let kernels: Vec<Kernel> = kernels::all().collect();
        for module in kernels.chunk_by(|a, b| a.module_name() == b.module_name()) {
            for target in kernels::targets() {
                let image = module[0].image(target);
                let text = String::from_utf8_lossy(bytemuck::cast_slice(&image));
                assert_eq!(text.starts_with("\x7fELF"), target.is_machine_code);
                assert!(text.ends_with('\0'));
                for kernel in module {
                    assert!(
                        text.contains(kernel.name().to_str().unwrap()),
                        "{target} lacks {:?}",
                        kernel.name()
                    );
                }
            }
        }
    }
}
