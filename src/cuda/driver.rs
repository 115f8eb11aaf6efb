//! The one file that calls the CUDA driver.
//!
//! It takes cudarc's types but not its loader, which panics on a missing library or symbol, can pick a stub
//! `libcuda.so`, and returns an enum that lacks some result codes. Here every entry point returns an integer.

use super::plan::{Launch, Schedule};
use crate::error::{Error, Kind, Result};
use cudarc::driver::sys::{
    CUcontext, CUdevice, CUdevice_attribute, CUfunction_attribute, CUkernel, CUlaunchAttribute,
    CUlaunchAttributeID, CUlaunchConfig, CUlibrary, CUpointer_attribute, CUstream,
};
use once_cell::sync::OnceCell;
use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::ptr::null_mut;

/// Context-independent kernels came with CUDA 12.0.
const OLDEST_DRIVER: c_int = 12000;
/// The blocks of a cluster cannot run at once here.
const REFUSES_CLUSTER: [c_int; 3] = [720, 801, 912];
/// No image for this GPU, or one that this driver cannot read or compile, and what may lie behind it.
const LACKS_KERNEL: [(c_int, &str); 6] = [
    (200, ""),
    (209, ""),
    (218, ""),
    (221, ", so the driver's libnvidia-ptxjitcompiler.so is missing"),
    (222, ", so the PTX is too new for the driver"),
    (223, ", so CUDA_DISABLE_PTX_JIT or CUDA_DISABLE_JIT forbids compiling PTX"),
];

macro_rules! entry_points {
    ($($name:ident($($argument:ty),*);)*) => {
        #[allow(non_snake_case)]
        pub struct Driver {
            /// The latest CUDA that it supports: 12030 for 12.3.
            pub version: c_int,
            $($name: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Driver {
            fn resolve(library: *mut c_void) -> Result<Self> {
                Ok(Self {version: 0, $($name: {
                    // SAFETY: the handle is open, and the name ends in a zero.
                    let symbol = unsafe { libc::dlsym(library, concat!(stringify!($name), "\0").as_ptr().cast()) };
                    if symbol.is_null() {
                        return Err(error!(
                            NoDriver,
                            "libcuda.so.1 lacks {}; upgrade the NVIDIA driver", stringify!($name)
                        ));
                    }
                    // SAFETY: the signature is the one in cuda.h.
                    unsafe { std::mem::transmute::<*mut c_void, unsafe extern "C" fn($($argument),*) -> c_int>(symbol) }
                },)*})
            }
        }
    };
}

entry_points! {
    cuInit(c_uint);
    cuDriverGetVersion(*mut c_int);
    cuGetErrorName(c_int, *mut *const c_char);
    cuCtxGetCurrent(*mut CUcontext);
    cuCtxPushCurrent_v2(CUcontext);
    cuCtxPopCurrent_v2(*mut CUcontext);
    cuCtxGetDevice(*mut CUdevice);
    cuDevicePrimaryCtxRetain(*mut CUcontext, CUdevice);
    cuDevicePrimaryCtxRelease_v2(CUdevice);
    cuDeviceGetAttribute(*mut c_int, CUdevice_attribute, CUdevice);
    cuStreamGetCtx(CUstream, *mut CUcontext);
    cuStreamIsCapturing(CUstream, *mut c_int);
    cuThreadExchangeStreamCaptureMode(*mut c_int);
    cuPointerGetAttributes(c_uint, *const CUpointer_attribute, *mut *mut c_void, u64);
    cuLibraryLoadData(*mut CUlibrary, *const c_void, *mut c_void, *mut c_void, c_uint, *mut c_void, *mut c_void, c_uint);
    cuLibraryGetKernel(*mut CUkernel, CUlibrary, *const c_char);
    cuKernelGetFunction(*mut *mut c_void, CUkernel);
    cuKernelGetAttribute(*mut c_int, CUfunction_attribute, CUkernel, CUdevice);
    cuKernelSetAttribute(CUfunction_attribute, c_int, CUkernel, CUdevice);
    cuLaunchKernelEx(*const CUlaunchConfig, CUkernel, *mut *mut c_void, *mut *mut c_void);
}

/// Calls an entry point, and turns a failure into an error that names it.
macro_rules! call {
    ($driver:expr, $name:ident($($argument:expr),*)) => {
        $driver.check(stringify!($name), ($driver.$name)($($argument),*))
    };
}

static DRIVER: OnceCell<Result<Driver>> = OnceCell::new();

/// "CUDA 12.3" for 12030.
pub fn cuda_name(version: c_int) -> String {
    format!("CUDA {}.{}", version / 1000, version % 1000 / 10)
}

/// What the driver knows of an address.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Memory {
    Unknown,
    /// Pinned or managed: the CPU and every GPU reach it.
    Shared {
        device: CUdevice,
    },
    Device {
        device: CUdevice,
        context: CUcontext,
    },
}

/// Makes a context current until it is dropped.
pub struct Entered {
    driver: &'static Driver,
    pushed: bool,
    retained: Option<CUdevice>,
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: each call undoes one that `Driver::enter` made.
        unsafe {
            if self.pushed {
                (self.driver.cuCtxPopCurrent_v2)(&mut null_mut());
            }
            if let Some(device) = self.retained {
                (self.driver.cuDevicePrimaryCtxRelease_v2)(device);
            }
        }
    }
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        DRIVER.get_or_init(Self::open).as_ref().map_err(Error::clone)
    }

    /// The driver, if an earlier call has opened it.
    pub fn opened() -> Option<&'static Self> {
        DRIVER.get()?.as_ref().ok()
    }

    fn open() -> Result<Self> {
        // SAFETY: the name is a C string, and the library is never closed.
        let library = unsafe { libc::dlopen(c"libcuda.so.1".as_ptr(), libc::RTLD_NOW) };
        if library.is_null() {
            return Err(error!(
                NoDriver,
                "no CUDA driver: libcuda.so.1 cannot be loaded; install the NVIDIA driver, or use host memory"
            ));
        }
        let driver = Self::resolve(library)?;
        let mut version = 0;
        // SAFETY: the only pointer is to a local.
        unsafe { call!(driver, cuDriverGetVersion(&mut version)).and_then(|()| call!(driver, cuInit(0))) }
            .map_err(|cause| error!(NoDriver, "the CUDA driver finds no usable GPU: {}", cause.message))?;
        if version < OLDEST_DRIVER {
            let cuda = cuda_name(version);
            return Err(error!(
                NoDriver,
                "the driver is for {cuda}; upgrade the NVIDIA driver to 525 or later"
            ));
        }
        Ok(Self { version, ..driver })
    }

    fn check(&self, function: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let mut name = std::ptr::null();
        // SAFETY: on success the driver points `name` to a static C string.
        let name = unsafe {
            let known = (self.cuGetErrorName)(code, &mut name) == 0 && !name.is_null();
            if known { CStr::from_ptr(name) } else { c"an unknown error" }
        };
        let lacks_kernel = LACKS_KERNEL.iter().find(|&&(known, _)| known == code);
        let (kind, cause) = lacks_kernel.map_or((Kind::Cuda, ""), |&(_, cause)| (Kind::NoKernel, cause));
        let name = name.to_string_lossy();
        Err(Error { kind, message: format!("{function} failed with {name} ({code}){cause}") })
    }

    pub fn memory(&self, address: usize) -> Result<Memory> {
        use CUpointer_attribute::*;
        const ASKED: [CUpointer_attribute; 4] = [
            CU_POINTER_ATTRIBUTE_MEMORY_TYPE,
            CU_POINTER_ATTRIBUTE_IS_MANAGED,
            CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL,
            CU_POINTER_ATTRIBUTE_CONTEXT,
        ];
        let (mut kind, mut managed, mut device, mut context): (c_uint, c_uint, CUdevice, CUcontext) =
            (0, 0, 0, null_mut());
        let mut answers: [*mut c_void; 4] = [
            (&raw mut kind).cast(),
            (&raw mut managed).cast(),
            (&raw mut device).cast(),
            (&raw mut context).cast(),
        ];
        // SAFETY: each answer has its attribute's type. The address is looked up, not read.
        unsafe {
            call!(self, cuPointerGetAttributes(4, ASKED.as_ptr(), answers.as_mut_ptr(), address as u64))
        }?;
        Ok(match kind {
            0 => Memory::Unknown,
            2 if managed == 0 => Memory::Device { device, context },
            _ => Memory::Shared { device: device.max(0) },
        })
    }

    /// Enters the stream's context. A default stream has the current one, or else that of `hint`.
    ///
    /// # Safety
    /// `stream` is a live stream or a default one.
    pub unsafe fn enter(&'static self, stream: CUstream, hint: Option<(&str, usize)>) -> Result<Entered> {
        let mut entered = Entered { driver: self, pushed: false, retained: None };
        let mut current = null_mut();
        // SAFETY: the pointers are to locals, and the caller vouches for the stream.
        unsafe {
            call!(self, cuCtxGetCurrent(&mut current))?;
            let mut wanted = current;
            // Handles up to 2 name the default streams.
            if stream.addr() > 2 {
                call!(self, cuStreamGetCtx(stream, &mut wanted))?;
            } else if current.is_null() {
                let (name, address) = hint.ok_or_else(|| {
                    error!(
                        Invalid,
                        "this thread has no current CUDA context; select a device, or pass a stream"
                    )
                })?;
                match self.memory(address)? {
                    Memory::Unknown => return Err(super::not_cuda_memory(name, address)),
                    Memory::Device { context, .. } if !context.is_null() => wanted = context,
                    // Memory from a pool belongs to no context.
                    Memory::Device { device, .. } | Memory::Shared { device } => {
                        call!(self, cuDevicePrimaryCtxRetain(&mut wanted, device))?;
                        entered.retained = Some(device);
                    }
                }
            }
            if wanted != current {
                call!(self, cuCtxPushCurrent_v2(wanted))?;
                entered.pushed = true;
            }
        }
        Ok(entered)
    }

    /// # Safety
    /// `stream` is a live stream or a default one.
    pub unsafe fn is_capturing(&self, stream: CUstream) -> bool {
        let mut status = 0;
        // SAFETY: the pointer is to a local, and the caller vouches for the stream.
        unsafe { (self.cuStreamIsCapturing)(stream, &mut status) == 0 && status != 0 }
    }

    /// Runs `load` with the calls allowed that a capture forbids by default, whichever thread is capturing.
    pub fn despite_capture<T>(&self, load: impl FnOnce() -> Result<T>) -> Result<T> {
        const RELAXED: c_int = 2;
        let mut mode = RELAXED;
        // SAFETY: the pointer is to a local.
        let mut exchange = || unsafe { call!(self, cuThreadExchangeStreamCaptureMode(&mut mode)) };
        exchange()?;
        let result = load();
        exchange().and(result)
    }

    pub fn current_device(&self) -> Result<CUdevice> {
        let mut device = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuCtxGetDevice(&mut device)) }.map(|()| device)
    }

    pub fn device_attribute(&self, device: CUdevice, attribute: CUdevice_attribute) -> Result<u32> {
        let mut value = 0;
        // SAFETY: the pointer is to a local.
        unsafe { call!(self, cuDeviceGetAttribute(&mut value, attribute, device)) }.map(|()| value as u32)
    }

    pub fn load_library(&self, image: &[u64]) -> Result<Library> {
        let (mut library, none) = (null_mut(), null_mut());
        // SAFETY: the image is whole. Without options, the driver makes its own copy.
        unsafe {
            call!(self, cuLibraryLoadData(&mut library, image.as_ptr().cast(), none, none, 0, none, none, 0))
        }?;
        Ok(Library(library))
    }

    /// Finds a kernel, and lets it use all `shared_limit` bytes of shared memory on this device.
    pub fn function(
        &self,
        library: Library,
        name: &CStr,
        device: CUdevice,
        shared_limit: u32,
    ) -> Result<Function> {
        use CUfunction_attribute::*;
        let (mut kernel, mut fixed, mut ptx) = (null_mut(), 0, 0);
        // SAFETY: libraries are never unloaded, and the pointers are to locals and a C string.
        unsafe {
            call!(self, cuLibraryGetKernel(&mut kernel, library.0, name.as_ptr()))?;
            call!(
                self,
                cuKernelGetAttribute(&mut fixed, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, kernel, device)
            )?;
            call!(self, cuKernelGetAttribute(&mut ptx, CU_FUNC_ATTRIBUTE_PTX_VERSION, kernel, device))?;
            let (dynamic, bytes) =
                (CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, shared_limit as c_int - fixed);
            call!(self, cuKernelSetAttribute(dynamic, bytes, kernel, device))?;
        }
        Ok(Function { kernel, from_sm_90: ptx >= 90 })
    }

    /// Puts the kernel's code into the current context now, and not at its first launch.
    pub fn make_resident(&self, function: Function) -> Result<()> {
        // SAFETY: the kernel is live, and the pointer is to a temporary.
        unsafe { call!(self, cuKernelGetFunction(&mut null_mut(), function.kernel)) }
    }

    /// Returns false if clusters cannot run.
    ///
    /// # Safety
    /// `launch` is for `function`, and its addresses and the stream are valid in the current context.
    pub unsafe fn launch(&self, function: Function, launch: &Launch, stream: CUstream) -> Result<bool> {
        use CUlaunchAttributeID::*;
        // SAFETY: zeros are the attribute that is ignored.
        let mut attribute: CUlaunchAttribute = unsafe { std::mem::zeroed() };
        match launch.schedule {
            Schedule::Cluster(_) if !function.from_sm_90 => return Ok(false),
            Schedule::Cluster(blocks) => {
                attribute.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
                (attribute.value.clusterDim.x, attribute.value.clusterDim.y, attribute.value.clusterDim.z) =
                    (blocks, 1, 1);
            }
            Schedule::Early if function.from_sm_90 => {
                attribute.id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
                attribute.value.programmaticStreamSerializationAllowed = 1;
            }
            _ => {}
        }
        let config = CUlaunchConfig {
            gridDimX: launch.blocks,
            gridDimY: 1,
            gridDimZ: 1,
            blockDimX: launch.threads,
            blockDimY: 1,
            blockDimZ: 1,
            sharedMemBytes: launch.shared_bytes,
            hStream: stream,
            numAttrs: c_uint::from(attribute.id != CU_LAUNCH_ATTRIBUTE_IGNORE),
            attrs: &mut attribute,
        };
        let mut parameter: *mut c_void = launch.parameters.as_ptr().cast_mut().cast();
        // SAFETY: the kernel takes one parameter, which the driver copies. The caller vouches for the rest.
        let code = unsafe { (self.cuLaunchKernelEx)(&config, function.kernel, &mut parameter, null_mut()) };
        if matches!(launch.schedule, Schedule::Cluster(_)) && REFUSES_CLUSTER.contains(&code) {
            return Ok(false);
        }
        self.check("cuLaunchKernelEx", code).map(|()| true)
    }
}

#[derive(Clone, Copy)]
pub struct Library(CUlibrary);

#[derive(Clone, Copy)]
pub struct Function {
    kernel: CUkernel,
    /// Only code built for sm_90 or later has clusters, and the wait that makes an early launch safe.
    from_sm_90: bool,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Library {}
// SAFETY: as above.
unsafe impl Sync for Library {}
// SAFETY: as above.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}
