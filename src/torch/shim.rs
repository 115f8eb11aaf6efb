//! The entry points of torch/csrc/stable/c/shim.h and torch/csrc/inductor/aoti_torch/c/shim.h.

use crate::error::Result;
use once_cell::sync::OnceCell;
use std::ffi::{CStr, c_char, c_void};

/// The version of the interface that the operators follow: 2.10.
pub const VERSION: u64 = 0x020a << 48;

pub type Handle = *mut c_void;
/// It finds its arguments on the stack, leaves its results there, and fails by a C++ exception.
pub type Kernel = unsafe extern "C-unwind" fn(stack: *mut u64, arguments: u64, results: u64);

/// A loaded library, with those that it depends on.
#[derive(Clone, Copy)]
pub struct Loaded(Handle);

impl Loaded {
    fn find(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string, and nothing is loaded that was not already.
        let handle = unsafe { libc::dlopen(name.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
        (!handle.is_null()).then_some(Self(handle))
    }

    pub fn libtorch() -> Option<Self> {
        Self::find(c"libtorch_cpu.so")
    }

    /// # Safety
    /// `T` is a pointer to what the symbol is.
    pub unsafe fn symbol<T>(self, name: &CStr) -> Option<T> {
        // SAFETY: the handle is never closed. The caller vouches for the type.
        unsafe {
            let symbol = libc::dlsym(self.0, name.as_ptr());
            (!symbol.is_null()).then(|| std::mem::transmute_copy(&symbol))
        }
    }
}

macro_rules! c_string {
    ($($piece:expr),*) => {
        const {
            match std::ffi::CStr::from_bytes_with_nul(concat!($($piece,)* "\0").as_bytes()) {
                Ok(text) => text,
                Err(_) => panic!("not a C string"),
            }
        }
    };
}

macro_rules! entry_points {
    ($table:ident: $($name:ident($($argument:ty),*) -> $result:ty;)*) => {
        #[allow(non_snake_case)]
        pub struct $table {
            $(pub $name: unsafe extern "C" fn($($argument),*) -> $result,)*
        }

        impl $table {
            fn resolve(library: Loaded) -> Option<Self> {
                // SAFETY: each signature is the one in PyTorch's header.
                unsafe { Some(Self { $($name: library.symbol(c_string!(stringify!($name)))?,)* }) }
            }
        }
    };
}

entry_points! { Shim:
    aoti_torch_library_init_fragment(*const c_char, *const c_char, u32, *mut Handle) -> i32;
    aoti_torch_library_init_impl(*const c_char, *const c_char, *const c_char, u32, *mut Handle) -> i32;
    aoti_torch_library_def(Handle, *const c_char) -> i32;
    torch_library_impl(Handle, *const c_char, Kernel, u64) -> i32;
    aoti_torch_delete_library_object(Handle) -> i32;
    torch_call_dispatcher(*const c_char, *const c_char, *mut u64, u64) -> i32;
    aoti_record_function_start(*const c_char, Handle, *const Handle, u64, *mut Handle) -> i32;
    aoti_record_function_end(Handle) -> i32;
    aoti_torch_grad_mode_is_enabled() -> bool;
    torch_get_num_threads(*mut u32) -> i32;
    torch_parallel_for(i64, i64, i64, unsafe extern "C" fn(i64, i64, Handle), Handle) -> i32;
    aoti_torch_get_current_device_index(*mut i32) -> i32;
    aoti_torch_create_device_guard(i32, *mut Handle) -> i32;
    aoti_torch_delete_device_guard(Handle) -> i32;

    aoti_torch_device_type_cpu() -> i32;
    aoti_torch_device_type_cuda() -> i32;
    aoti_torch_layout_strided() -> i32;
    aoti_torch_is_defined(Handle, *mut bool) -> i32;
    aoti_torch_get_layout(Handle, *mut i32) -> i32;
    aoti_torch_get_dim(Handle, *mut i64) -> i32;
    aoti_torch_get_sizes(Handle, *mut *const i64) -> i32;
    aoti_torch_get_strides(Handle, *mut *const i64) -> i32;
    aoti_torch_get_dtype(Handle, *mut i32) -> i32;
    aoti_torch_get_device_type(Handle, *mut i32) -> i32;
    aoti_torch_get_device_index(Handle, *mut i32) -> i32;
    aoti_torch_get_storage_offset(Handle, *mut i64) -> i32;
    aoti_torch_get_storage_size(Handle, *mut i64) -> i32;
    torch_get_const_data_ptr(Handle, *mut Handle) -> i32;
    torch_get_mutable_data_ptr(Handle, *mut Handle) -> i32;
    aoti_torch_empty_strided(i64, *const i64, *const i64, i32, i32, i32, *mut Handle) -> i32;
    aoti_torch__reinterpret_tensor(Handle, i64, *const i64, *const i64, i64, *mut Handle) -> i32;
    aoti_torch_new_tensor_handle(Handle, *mut Handle) -> i32;
    aoti_torch_new_uninitialized_tensor(*mut Handle) -> i32;
    aoti_torch_delete_tensor_object(Handle) -> i32;
    aoti_torch_copy_(Handle, Handle, i32) -> i32;
    aoti_torch_zero_(Handle) -> i32;

    torch_new_list_reserve_size(usize, *mut Handle) -> i32;
    torch_list_push_back(Handle, u64) -> i32;
    torch_list_size(Handle, *mut usize) -> i32;
    torch_list_get_item(Handle, usize, *mut u64) -> i32;
    torch_delete_list(Handle) -> i32;
    torch_new_string_handle(*const c_char, usize, *mut Handle) -> i32;
    torch_string_c_str(Handle, *mut *const c_char) -> i32;
    torch_delete_string(Handle) -> i32;
    // C++'s `new` and `delete`. An optional value on the stack is a pointer from `new`.
    _Znwm(usize) -> Handle;
    _ZdlPv(Handle) -> ();
}

entry_points! { CudaShim:
    aoti_torch_get_current_cuda_stream(i32, *mut Handle) -> i32;
    aoti_torch_cuda_caching_allocator_raw_alloc(u64, *mut Handle) -> i32;
    aoti_torch_cuda_caching_allocator_raw_delete(Handle) -> i32;
}

static SHIM: OnceCell<Shim> = OnceCell::new();

pub fn open() -> Result<()> {
    let resolve = || {
        let library = Loaded::libtorch().ok_or_else(|| {
            error!(Unsupported, "libtorch_cpu.so is not loaded; link or import PyTorch first")
        })?;
        Shim::resolve(library)
            .ok_or_else(|| error!(Unsupported, "this PyTorch is older than 2.10; upgrade it"))
    };
    SHIM.get_or_try_init(resolve).map(drop)
}

pub fn shim() -> &'static Shim {
    SHIM.get().expect("operators are registered only after `open`")
}

pub fn cuda() -> Option<&'static CudaShim> {
    static CUDA: OnceCell<CudaShim> = OnceCell::new();
    CUDA.get_or_try_init(|| Loaded::find(c"libtorch_cuda.so").and_then(CudaShim::resolve).ok_or(())).ok()
}

/// Calls an entry point whose last argument receives the result. PyTorch logs the cause of a failure itself.
macro_rules! ask {
    ($name:ident($($argument:expr),*)) => {{
        let mut answer = std::mem::MaybeUninit::uninit();
        match ($crate::torch::shim::shim().$name)($($argument,)* answer.as_mut_ptr()) {
            0 => Ok(answer.assume_init()),
            _ => Err(failure!(Runtime, "PyTorch's {} failed", stringify!($name))),
        }
    }};
}
