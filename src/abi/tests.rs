use std::path::Path;

#[test]
fn header_is_fresh() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR"));
    let config = cbindgen::Config::from_file(root.join("cbindgen.toml")).unwrap();
    let bindings = cbindgen::Builder::new().with_config(config).with_src(root.join("src/abi/mod.rs"));
    let mut fresh = Vec::new();
    bindings.generate().unwrap().write(&mut fresh);
    let path = root.join("include/ferrostat.h");
    if std::env::var_os("FERROSTAT_BLESS").is_some() {
        std::fs::write(&path, &fresh).unwrap();
    }
    assert!(std::fs::read(path).unwrap() == fresh, "stale header: FERROSTAT_BLESS=1 cargo test header");
}

#[test]
fn version_is_the_crate_s() {
    let version = super::library::ferrostat_version();
    let text = format!("{}.{}.{}", version / 1_000_000, version / 1000 % 1000, version % 1000);
    assert_eq!(text, env!("CARGO_PKG_VERSION"));
}
