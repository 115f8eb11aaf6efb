//! Compiles each `kernels/<group>/<name>.cu`, the module `<group>_<name>`, to one image for each target.
//! `src/cuda/kernels.rs` embeds the images, and `<module>.fatbin` is for callers that launch kernels themselves.
//!
//! - `FERROSTAT_CUDA_ARCHS`: targets such as `90` or `80,90,75-virtual`, or `none` for a CPU-only library. By
//!   default they are for this machine's cards.
//! - `FERROSTAT_KERNEL_DIR`: where the fatbins and `params/*.h` go. Builds that share it share the compiled kernels.
//! - `CUDACXX`, `CUDA_HOME` or `PATH`: where nvcc is.

#[path = "src/network/sources.rs"]
mod networks;
#[path = "src/cuda/target.rs"]
mod target;

use lzma_rust2::{LzmaOptions, LzmaWriter};
use std::collections::BTreeSet;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;
use std::time::UNIX_EPOCH;
use std::{env, fs, thread};
use target::Target;

/// The capabilities that the kernels' source tells apart, with `built_for`. Each target is made from the PTX of
/// the latest that it has, so nvcc's front end runs at most three times for a module.
const GENERATIONS: [u32; 3] = [75, 80, 90];

/// Without a card to go by: machine code for the cards that the kernels are tuned on, and PTX for every other one.
const FOR_ANY_CARD: &str = "90,75-virtual,80-virtual,90-virtual";

const NVCC_FLAGS: [&str; 7] = [
    "--ptx",
    "-std=c++17",
    "-Ikernels",
    // The host's compiler only preprocesses, so any will do whose headers nvcc can read.
    "-allow-unsupported-compiler",
    "-D_GLIBCXX_DO_NOT_USE_BUILTIN_TRAITS",
    // Otherwise glibc, from 2.41 on, declares functions such as `rsqrt` in a way that clashes with CUDA's.
    "-U_GNU_SOURCE",
    "-D_DEFAULT_SOURCE",
];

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

/// Returns what the command wrote to its standard error.
fn run(command: &mut Command) -> String {
    let output = command.output().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    let report = String::from_utf8_lossy(&output.stderr).into_owned();
    assert!(output.status.success(), "{command:?} failed:\n{report}");
    report
}

fn hash(value: impl Hash) -> String {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish().to_string()
}

/// Calls `write` unless `file` was last made from the same inputs, and returns the file's content.
fn make(file: &Path, inputs: impl Hash, write: impl FnOnce()) -> Vec<u8> {
    let (stamp, hash) = (format!("{}.stamp", file.display()), hash(inputs));
    if !file.exists() || !fs::read_to_string(&stamp).is_ok_and(|built| built == hash) {
        let _ = fs::remove_file(&stamp);
        write();
        fs::write(stamp, hash).unwrap();
    }
    fs::read(file).unwrap()
}

fn ptx_for(capability: u32) -> Target {
    let generation = GENERATIONS.into_iter().rfind(|&generation| generation <= capability).unwrap();
    Target { is_machine_code: false, capability: generation }
}

fn parse_targets(archs: &str) -> Vec<Target> {
    let target = |arch: &str| {
        let number = arch.strip_suffix("-virtual").unwrap_or(arch);
        let capability = number.parse().ok().filter(|&capability| capability >= GENERATIONS[0]);
        let capability = capability.unwrap_or_else(|| {
            panic!(
                "FERROSTAT_CUDA_ARCHS has {arch:?}; use numbers from 75, such as 90 or 80-virtual, or none"
            )
        });
        if number == arch { Target { is_machine_code: true, capability } } else { ptx_for(capability) }
    };
    archs.split([',', ';', ' ']).filter(|arch| !["", "none"].contains(arch)).map(target).collect()
}

/// Machine code for each of this machine's cards that nvcc knows, and the PTX that it is made from.
fn targets_for_own_cards(compiler: &Compiler) -> Vec<Target> {
    let query =
        Command::new("nvidia-smi").args(["--query-gpu=compute_cap", "--format=csv,noheader"]).output();
    let cards = String::from_utf8_lossy(&query.map_or(Vec::new(), |output| output.stdout)).replace('.', "");
    let known = compiler.ask("--list-gpu-code");
    let mut targets = Vec::new();
    for capability in cards.lines().filter_map(|line| line.trim().parse().ok()) {
        let machine_code = Target { is_machine_code: true, capability };
        if capability >= GENERATIONS[0] {
            targets.push(ptx_for(capability));
            targets
                .extend(known.lines().any(|code| code == machine_code.to_string()).then_some(machine_code));
        }
    }
    if targets.is_empty() { parse_targets(FOR_ANY_CARD) } else { targets }
}

/// Machine code first, and each kind by rising capability.
fn ordered(mut targets: Vec<Target>) -> Vec<Target> {
    targets.sort_by_key(|target| (!target.is_machine_code, target.capability));
    targets.dedup();
    targets
}

/// The fatbins are the largest part of a wheel. So where they have a generation's own machine code, they leave out
/// that of its later cards, if another target serves those.
fn is_in_fatbin(target: Target, targets: &[Target]) -> bool {
    let generation = ptx_for(target.capability);
    let first = Target { is_machine_code: true, ..generation };
    let is_served = |other: Target| targets.contains(&other) && other.runs_on(target.capability);
    let is_spare = targets.contains(&first) && (is_served(first) || is_served(generation));
    target.capability == generation.capability || !is_spare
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

/// nvcc's own compression needs driver 550, or else is half as strong.
fn compress(image: &[u8], target: Target) -> Vec<u8> {
    let options = if target.is_machine_code {
        // Instructions are 16 bytes long.
        LzmaOptions { dict_size: 1 << 20, lc: 0, lp: 4, pb: 4, ..LzmaOptions::with_preset(6) }
    } else {
        // On PTX, preset 6 takes ten times as long.
        LzmaOptions::with_preset(1)
    };
    let mut writer = LzmaWriter::new_use_header(Vec::new(), &options, Some(image.len() as u64)).unwrap();
    writer.write_all(image).unwrap();
    writer.finish().unwrap()
}

struct Compiler {
    nvcc: PathBuf,
    /// All that `nvcc --version` prints.
    version: String,
}

impl Compiler {
    fn find() -> Self {
        let in_home = setting("CUDA_HOME").map(|home| Path::new(&home).join("bin/nvcc"));
        let nvcc = setting("CUDACXX").map(PathBuf::from).or(in_home).unwrap_or("nvcc".into());
        let mut compiler = Self { nvcc, version: String::new() };
        compiler.version = compiler.ask("--version");
        compiler
    }

    fn ask(&self, flag: &str) -> String {
        let output = Command::new(&self.nvcc).arg(flag).output().unwrap_or_else(|error| {
            panic!(
                "cannot run {}: {error}. Set CUDACXX or CUDA_HOME, build with make, which fetches nvcc, \
                 or set FERROSTAT_CUDA_ARCHS=none for a CPU-only library",
                self.nvcc.display()
            )
        });
        String::from_utf8_lossy(&output.stdout).into_owned()
    }

    /// The toolkit's version as the driver counts it: 12090 for 12.9.
    fn cuda_version(&self) -> u32 {
        let parse = || {
            let (major, rest) = self.version.split_once("release ")?.1.split_once('.')?;
            Some(major.parse::<u32>().ok()? * 1000 + rest.split_once(',')?.0.parse::<u32>().ok()? * 10)
        };
        parse().unwrap_or_else(|| panic!("{} is not nvcc: it says {:?}", self.nvcc.display(), self.version))
    }

    /// One of the tools that lie beside nvcc. A wrapper or a link may stand in for nvcc, so it is asked.
    fn tool(&self, name: &str) -> PathBuf {
        let plan = run(Command::new(&self.nvcc)
            .args(["--dryrun", "--ptx", "-x", "cu", "/dev/null"])
            .args(NVCC_FLAGS));
        let folder = plan.lines().find_map(|line| line.strip_prefix("#$ _HERE_="));
        folder.map(|folder| Path::new(folder).join(name)).filter(|tool| tool.exists()).unwrap_or(name.into())
    }
}

struct Module {
    name: String,
    source: PathBuf,
}

struct Build {
    compiler: Compiler,
    ptxas: PathBuf,
    fatbinary: PathBuf,
    targets: Vec<Target>,
    folder: PathBuf,
}

impl Build {
    fn image_path(&self, module: &Module, target: Target) -> PathBuf {
        let extension = if target.is_machine_code { "cubin" } else { "ptx" };
        self.folder.join(format!("images/{}/{target}.{extension}", module.name))
    }

    fn ptx(&self, module: &Module, generation: Target) -> Vec<u8> {
        let file = self.image_path(module, generation);
        let mut sources = BTreeSet::new();
        collect_sources(module.source.clone(), &self.folder, &mut sources);
        make(&file, (&self.compiler.version, NVCC_FLAGS, sources), || {
            let mut nvcc = Command::new(&self.compiler.nvcc);
            nvcc.args(NVCC_FLAGS).arg(format!("-arch={generation}")).arg("-I").arg(&self.folder);
            run(nvcc.arg(&module.source).arg("-o").arg(&file));
        })
    }

    /// Returns the compressed image and ptxas's report. For a PTX target ptxas only checks the instructions.
    fn image(&self, module: &Module, target: Target) -> (Vec<u8>, Vec<u8>) {
        let generation = ptx_for(target.capability);
        let ptx = self.ptx(module, generation);
        let file = self.image_path(module, target);
        let (compressed, log) = (file.with_extension("lzma"), file.with_extension("log"));
        let image = make(&compressed, (&self.compiler.version, ptx), || {
            let mut ptxas = Command::new(&self.ptxas);
            ptxas.arg("-v").arg(format!("-arch={target}")).arg(self.image_path(module, generation));
            if target.is_machine_code {
                ptxas.arg("-o").arg(&file);
            }
            fs::write(&log, run(&mut ptxas)).unwrap();
            fs::write(&compressed, compress(&fs::read(&file).unwrap(), target)).unwrap();
        });
        (image, fs::read(log).unwrap())
    }

    /// Writes the module's fatbin and report, and returns its images, each after its length in 4 bytes.
    fn compile(&self, module: &Module) -> Vec<u8> {
        fs::create_dir_all(self.folder.join("images").join(&module.name)).unwrap();
        let (mut images, mut report) = (Vec::new(), Vec::new());
        for &target in &self.targets {
            let (image, log) = self.image(module, target);
            images.extend((image.len() as u32).to_le_bytes());
            images.extend(image);
            report.extend(log);
        }
        let fatbin = self.folder.join(format!("{}.fatbin", module.name));
        fs::write(fatbin.with_extension("log"), report).unwrap();
        make(&fatbin, &images, || self.link(module, &fatbin));
        images
    }

    fn link(&self, module: &Module, fatbin: &Path) {
        let mut fatbinary = Command::new(&self.fatbinary);
        // A comma in a path would end an image's option.
        fatbinary.current_dir(&self.folder).args(["--64", "--compress-all", "--create"]).arg(fatbin);
        for &target in self.targets.iter().filter(|&&target| is_in_fatbin(target, &self.targets)) {
            let kind = if target.is_machine_code { "elf" } else { "ptx" };
            let path = self.image_path(module, target);
            let file = path.strip_prefix(&self.folder).unwrap().display();
            fatbinary.arg(format!("--image3=kind={kind},sm={},file={file}", target.capability));
        }
        run(&mut fatbinary);
    }

    /// Another build that shares the folder may link the fatbins for other targets. It then removes this build's
    /// mark, which makes cargo run this script again.
    fn claim_folder(&self) {
        let marks = self.folder.join("images/linked");
        let mark = marks.join(hash((&self.compiler.version, &self.targets)));
        let _ = fs::remove_dir_all(&marks);
        fs::create_dir_all(&marks).unwrap();
        fs::File::create(&mark).unwrap().set_modified(UNIX_EPOCH).unwrap();
        println!("cargo::rerun-if-changed={}", mark.display());
    }

    /// Removes what is left of modules that no longer exist.
    fn tidy(&self, modules: &[Module]) {
        let is_stale = |path: &PathBuf| modules.iter().all(|module| module.name != stem(path));
        for folder in entries(self.folder.join("images")).filter(is_stale) {
            fs::remove_dir_all(folder).unwrap();
        }
        for file in entries(&self.folder).filter(is_stale) {
            if file.extension().is_some_and(|extension| extension == "fatbin" || extension == "log") {
                fs::remove_file(file).unwrap();
            }
        }
    }
}

/// None for a CPU-only library.
fn configure(out: &Path) -> Option<Build> {
    let asked = setting("FERROSTAT_CUDA_ARCHS").map(|archs| parse_targets(&archs));
    if asked.as_ref().is_some_and(Vec::is_empty) {
        return None;
    }
    let compiler = Compiler::find();
    let targets = ordered(asked.unwrap_or_else(|| targets_for_own_cards(&compiler)));
    let folder = setting("FERROSTAT_KERNEL_DIR").map_or(out.join("kernels"), PathBuf::from);
    let folder = std::path::absolute(folder).unwrap();
    Some(Build {
        ptxas: compiler.tool("ptxas"),
        fatbinary: compiler.tool("fatbinary"),
        compiler,
        targets,
        folder,
    })
}

/// By name. That puts batchnorm's first, which are the slowest to compile.
fn modules() -> Vec<Module> {
    let is_source = |path: &PathBuf| path.extension().is_some_and(|extension| extension == "cu");
    let sources: BTreeSet<PathBuf> = entries("kernels").flat_map(entries).filter(is_source).collect();
    let module = |source: PathBuf| Module {
        name: format!("{}_{}", stem(source.parent().unwrap()), stem(&source)),
        source,
    };
    sources.into_iter().map(module).collect()
}

fn main() {
    println!("cargo::rerun-if-changed=kernels");
    println!("cargo::rerun-if-changed=src/cuda/params");
    println!("cargo::rustc-cdylib-link-arg=-Wl,-soname,libferrostat.so.1");
    // Worker threads and thread-local destructors outlive a dlclose.
    println!("cargo::rustc-cdylib-link-arg=-Wl,-z,nodelete");
    let out = PathBuf::from(env::var_os("OUT_DIR").unwrap());
    fs::write(out.join("squares.rs"), networks::squares()).unwrap();
    let build = configure(&out);
    let names: Vec<String> = build.iter().flat_map(|build| &build.targets).map(Target::to_string).collect();
    println!("cargo::rustc-env=FERROSTAT_TARGETS={}", names.join(" "));
    let cuda_version = build.as_ref().map_or(0, |build| build.compiler.cuda_version());
    println!("cargo::rustc-env=FERROSTAT_CUDA_VERSION={cuda_version}");
    let reports = build.as_ref().map_or(&out, |build| &build.folder);
    println!("cargo::rustc-env=FERROSTAT_KERNEL_DIR={}", reports.display());

    let modules = modules();
    if let Some(build) = &build {
        write_parameter_headers(&build.folder);
        fs::write(build.folder.join("networks.h"), networks::header()).unwrap();
        build.tidy(&modules);
        build.claim_folder();
    }
    let queue = Mutex::new(modules.into_iter());
    let next = || queue.lock().unwrap().next();
    thread::scope(|scope| {
        for _ in 0..env::var("NUM_JOBS").map_or(1, |jobs| jobs.parse().unwrap()) {
            scope.spawn(|| {
                while let Some(module) = next() {
                    let images = build.as_ref().map_or(Vec::new(), |build| build.compile(&module));
                    fs::write(out.join(format!("{}.images", module.name)), images).unwrap();
                }
            });
        }
    });
}
