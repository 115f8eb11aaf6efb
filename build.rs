//! Compiles each `kernels/<group>/<name>.cu` to `<group>_<name>.fatbin`, for `src/cuda/kernels.rs` to embed.
//!
//! - `FERROSTAT_CUDA_ARCHS`: targets such as `90` or `80,90,75-virtual`, or `none` for a CPU-only library.
//! - `FERROSTAT_KERNEL_DIR`: where the fatbins and `params/*.h` go. Builds that share it share the compiled kernels.
//! - `CUDACXX`, `CUDA_HOME` or `PATH`: where nvcc is.

#[path = "src/network/sources.rs"]
mod networks;

use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::{env, fs, thread};

/// Machine code for the cards that the kernels are tuned on, and PTX for every other one.
const DEFAULT_ARCHS: &str = "90,75-virtual,80-virtual,90-virtual";

fn setting(name: &str) -> Option<String> {
    println!("cargo::rerun-if-env-changed={name}");
    env::var(name).ok().filter(|value| !value.is_empty())
}

fn entries(folder: impl AsRef<Path>) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path())
}

fn stem(path: &Path) -> &str {
    path.file_stem().unwrap().to_str().unwrap()
}

/// Each target as (virtual architecture, the code to embed).
fn targets() -> Vec<(String, String)> {
    let archs = setting("FERROSTAT_CUDA_ARCHS").unwrap_or(DEFAULT_ARCHS.into());
    let target = |arch: &str| {
        let (number, prefix) =
            arch.strip_suffix("-virtual").map_or((arch, "sm"), |number| (number, "compute"));
        assert!(
            number.parse::<u32>().is_ok_and(|number| number >= 75),
            "FERROSTAT_CUDA_ARCHS has {arch:?}; use numbers from 75, such as 90 or 80-virtual, or none"
        );
        (format!("compute_{number}"), format!("{prefix}_{number}"))
    };
    archs.split([',', ';', ' ']).filter(|arch| !["", "none"].contains(arch)).map(target).collect()
}

/// Hands the kernels their parameter structs, as `params/<name>.h`.
fn write_parameter_headers(out: &Path) {
    fs::create_dir_all(out.join("params")).unwrap();
    for source in entries("src/cuda/params").filter(|path| stem(path) != "mod") {
        let mut builder = cbindgen::Builder::new().with_src(&source).with_pragma_once(true);
        builder = builder.with_no_includes().with_sys_include("stdint.h").with_documentation(false);
        if stem(&source) != "common" {
            builder = builder.with_include("params/common.h");
        }
        for line in fs::read_to_string(&source).unwrap().lines() {
            if let Some(rest) = line.strip_prefix("pub struct ").or(line.strip_prefix("pub enum ")) {
                builder = builder.include_item(rest.split(' ').next().unwrap());
            }
        }
        builder.generate().unwrap().write_to_file(out.join(format!("params/{}.h", stem(&source))));
    }
}

/// Adds a file and, recursively, the project's files that it includes.
fn collect_sources(path: PathBuf, out: &Path, found: &mut BTreeSet<String>) {
    let text = fs::read_to_string(&path).unwrap();
    if !found.insert(text.clone()) {
        return;
    }
    for name in text.lines().filter_map(|line| line.strip_prefix("#include \"")?.split('"').next()) {
        let own = Path::new("kernels").join(name);
        collect_sources(if own.exists() { own } else { out.join(name) }, out, found);
    }
}

struct Compiler {
    nvcc: PathBuf,
    version: Vec<u8>,
    flags: Vec<String>,
}

impl Compiler {
    fn find(targets: &[(String, String)]) -> Self {
        let in_home = setting("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc"));
        let nvcc = setting("CUDACXX").map(PathBuf::from).or(in_home).unwrap_or("nvcc".into());
        let version = Command::new(&nvcc).arg("--version").output().unwrap_or_else(|error| {
            panic!(
                "cannot run {}: {error}. Set CUDACXX or CUDA_HOME, build with make, which fetches nvcc, \
                 or set FERROSTAT_CUDA_ARCHS=none for a CPU-only library",
                nvcc.display()
            )
        });
        let flags = ["--fatbin", "-std=c++17", "-Xptxas=-v", "-Xfatbin=-compress-all", "-Ikernels"];
        let gencode = targets.iter().map(|(arch, code)| format!("-gencode=arch={arch},code={code}"));
        Self {
            nvcc,
            version: version.stdout,
            flags: flags.map(String::from).into_iter().chain(gencode).collect(),
        }
    }

    /// Compiles a module unless its sources are unchanged. ptxas's report goes beside it, as `.log`.
    fn compile(&self, source: &Path, fatbin: &Path, out: &Path) {
        let mut sources = BTreeSet::new();
        collect_sources(source.into(), out, &mut sources);
        let mut hasher = DefaultHasher::new();
        (&self.version, &self.flags, sources).hash(&mut hasher);
        let (stamp, hash) = (fatbin.with_extension("stamp"), hasher.finish().to_string());
        if fatbin.exists() && fs::read_to_string(&stamp).is_ok_and(|built| built == hash) {
            return;
        }
        let _ = fs::remove_file(&stamp);
        let mut command = Command::new(&self.nvcc);
        let output = command.args(&self.flags).arg("-I").arg(out).arg(source).arg("-o").arg(fatbin).output();
        let output = output.unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success(), "nvcc failed on {}:\n{report}", source.display());
        fs::write(fatbin.with_extension("log"), &*report).unwrap();
        fs::write(stamp, hash).unwrap();
    }
}

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed=src/cuda/params");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libferrostat.so.1");
    // Worker threads and thread-local destructors outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    fs::write(out.join("squares.rs"), networks::squares()).unwrap();
    let targets = targets();
    let folder = setting("FERROSTAT_KERNEL_DIR").filter(|_| !targets.is_empty());
    let folder = std::path::absolute(folder.map_or(out.join("kernels"), PathBuf::from)).unwrap();
    fs::create_dir_all(&folder).unwrap();
    println!("cargo::rustc-env=FERROSTAT_KERNEL_DIR={}", folder.display());
    let names: Vec<&str> = targets.iter().map(|(_, code)| code.as_str()).collect();
    println!("cargo::rustc-env=FERROSTAT_TARGETS={}", names.join(" "));

    let sources =
        entries("kernels").flat_map(entries).filter(|path| path.extension().is_some_and(|e| e == "cu"));
    let modules: Vec<(PathBuf, PathBuf)> = sources
        .map(|source| {
            (folder.join(format!("{}_{}.fatbin", stem(source.parent().unwrap()), stem(&source))), source)
        })
        .collect();
    for stale in entries(&folder).filter(|path| path.extension().is_some_and(|e| e == "fatbin")) {
        if targets.is_empty() || modules.iter().all(|(fatbin, _)| *fatbin != stale) {
            fs::remove_file(&stale).unwrap();
        }
    }
    if targets.is_empty() {
        for (fatbin, _) in modules {
            let _ = fs::remove_file(fatbin.with_extension("stamp"));
            fs::write(fatbin, []).unwrap();
        }
        return;
    }
    write_parameter_headers(&folder);
    fs::write(folder.join("networks.h"), networks::header()).unwrap();
    let compiler = Compiler::find(&targets);
    let queue = Mutex::new(modules);
    let next = || queue.lock().unwrap().pop();
    thread::scope(|scope| {
        for _ in 0..env::var("NUM_JOBS").map_or(1, |jobs| jobs.parse().unwrap()) {
            scope.spawn(|| {
                while let Some((fatbin, source)) = next() {
                    compiler.compile(&source, &fatbin, &folder);
                }
            });
        }
    });
}
